package guest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// buildPrograms puts the commands, examples and C peers on the guest's PATH,
// since compiling in a guest is far too slow. If one of them is called only, it
// alone is built.
func (j *Job) buildPrograms(ctx context.Context, only string, race bool) error {
	bin := filepath.Join(j.dir, "bin")
	if err := os.Mkdir(bin, 0o755); err != nil {
		return err
	}
	peers := filepath.Join(j.checkout, "tests", "internal", "peers")
	if source := filepath.Join(peers, only+".c"); exists(source) {
		return j.buildPeer(ctx, source, bin)
	}
	var patterns []string
	for _, tree := range []string{"cmd", "examples"} {
		if dir := filepath.Join(j.checkout, tree, only); only != "" && filepath.Base(dir) == only && exists(filepath.Join(dir, "main.go")) {
			return j.buildCommands(ctx, []string{dir}, race, bin)
		}
		found, err := treePatterns(filepath.Join(j.checkout, tree))
		if err != nil {
			return err
		}
		patterns = append(patterns, found...)
	}
	if err := j.buildCommands(ctx, patterns, race, bin); err != nil {
		return err
	}
	sources, _ := filepath.Glob(filepath.Join(peers, "*.c"))
	for _, source := range sources {
		if err := j.buildPeer(ctx, source, bin); err != nil {
			return err
		}
	}
	return nil
}

// buildCommands builds the main packages among patterns into bin.
func (j *Job) buildCommands(ctx context.Context, patterns []string, race bool, bin string) error {
	tools := j.toolchain(race)
	packages, err := tools.listPackages(ctx, j.checkout, patterns)
	if err != nil {
		return err
	}
	packages = slices.DeleteFunc(packages, func(p goPackage) bool { return p.Name != "main" })
	for i, batch := range batches(packages) {
		dir := filepath.Join(j.dir, fmt.Sprint("commands-", i))
		if err := j.buildBatch(ctx, tools, batch, dir, "", "build"); err != nil {
			return err
		}
		for _, p := range batch {
			if err := os.Link(filepath.Join(dir, p.binary()), filepath.Join(bin, p.binary())); err != nil {
				return fmt.Errorf("put %s on the guest's PATH: %w", p.ImportPath, err)
			}
		}
	}
	return nil
}

func (j *Job) toolchain(race bool, tags ...string) toolchain {
	return toolchain{arch: j.config.Arch, tags: append(tags, j.config.Tags...), race: race, gently: j.config.BuildGently}
}

// batches groups packages so that one go command can build a group into one
// directory: they share a module, and their binaries' names differ.
func batches(packages []goPackage) [][]goPackage {
	var groups [][]goPackage
	for _, p := range packages {
		i := slices.IndexFunc(groups, func(group []goPackage) bool {
			sameName := func(q goPackage) bool { return q.binary() == p.binary() }
			return group[0].Module == p.Module && !slices.ContainsFunc(group, sameName)
		})
		if i < 0 {
			i, groups = len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], p)
	}
	return groups
}

// buildBatch runs go build or go test -c into the new directory dir, where each
// binary's name ends in suffix. It first puts the last run's binaries there, so
// that the go tool links only those that have changed.
func (j *Job) buildBatch(ctx context.Context, tools toolchain, batch []goPackage, dir, suffix, verb string, flags ...string) error {
	kept := filepath.Join(j.cache, "build", cacheKey(tools.arch, strings.Join(tools.tags, ","), fmt.Sprint(tools.race)))
	if err := errors.Join(os.MkdirAll(kept, 0o755), os.Mkdir(dir, 0o755)); err != nil {
		return err
	}
	keptAs := map[string]string{}
	args := slices.Concat(flags, []string{"-ldflags=-w", "-o", dir + "/"})
	for _, p := range batch {
		binary := filepath.Join(dir, p.binary()+suffix)
		keptAs[binary] = filepath.Join(kept, cacheKey(p.Dir)+"-"+p.binary()+suffix)
		_ = os.Link(keptAs[binary], binary) // there may be none
		args = append(args, p.ImportPath)
	}
	if _, err := output(tools.command(ctx, batch[0].Module.Dir, verb, args...)); err != nil {
		return err
	}
	for binary, path := range keptAs {
		// Losing to a concurrent run only costs a link next time.
		_ = os.Remove(path)
		_ = os.Link(binary, path)
	}
	return nil
}

// peerLibraries names the library to link for a header that a peer includes.
var peerLibraries = [][2]string{
	{"<infiniband/mlx5dv.h>", "-lmlx5"},
	{"<infiniband/efadv.h>", "-lefa"},
	{"<rdma/rdma_", "-lrdmacm"},
	{"<rdma/rsocket.h>", "-lrdmacm"},
	{"<rdma/fabric.h>", "-lfabric"},
	{"<ucp/api/ucp.h>", "-lucp"},
	{"<ucs/type/status.h>", "-lucs"},
}

// buildPeer compiles one C file into bin, unless the cache has it.
func (j *Job) buildPeer(ctx context.Context, source, bin string) error {
	headers, _ := filepath.Glob(filepath.Join(filepath.Dir(source), "*.h"))
	var text string
	for _, file := range append(headers, source) {
		data, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		text += string(data)
	}
	flags := []string{"-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-libverbs"}
	if j.root != "/" {
		flags = append(flags, "--sysroot="+j.root)
	}
	for _, library := range peerLibraries {
		if strings.Contains(text, library[0]) {
			flags = append(flags, library[1])
		}
	}
	arch := architectures[j.config.Arch]
	name := strings.TrimSuffix(filepath.Base(source), ".c")
	path := filepath.Join(j.cache, "peers", name+"-"+cacheKey(append(flags, text)...))
	err := cached(j.cache, path, func(path string) error {
		_, err := output(hostCommand(ctx, "", arch.gcc, append([]string{"-o", path, source}, flags...)...))
		return err
	})
	if err != nil {
		return fmt.Errorf("%w\nif a compiler or header is missing, \"tests/run %s\" installs it", err, arch.stage)
	}
	return os.Link(path, filepath.Join(bin, name))
}

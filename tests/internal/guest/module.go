package guest

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
)

// A driver is a kernel module that Debian's kernels leave out.
type driver struct {
	name   string // of the module
	source string // its directory in Linux, which has no subdirectories
	option string // that enables it
}

// file is where the guest finds the module, below /lib/modules/RELEASE.
func (d *driver) file() string { return d.name + ".ko" }

// addDriver builds a module from Debian's unchanged source, the first time, and keeps it with the kernel.
func (k *kernel) addDriver(ctx context.Context, cache string, d *driver, gently bool) error {
	return cached(cache, filepath.Join(k.modulesDir(), k.release, d.file()), func(module string) error {
		fmt.Fprintf(os.Stderr, "guest: building the module %s for %s (only the first time)\n", d.name, k.release)
		work := filepath.Dir(module)
		root, source := filepath.Join(work, "root"), filepath.Join(work, "source")
		debian, err := openArchive(ctx, filepath.Join(work, "apt"), hostArch)
		if err != nil {
			return err
		}
		headers, sources, err := k.buildPackages(ctx, debian)
		if err != nil {
			return err
		}
		if err := debian.unpack(ctx, root, append([]string{"download", sources}, headers...)...); err != nil {
			return err
		}
		tarballs, _ := filepath.Glob(filepath.Join(root, "usr", "src", "linux-source-*.tar.xz"))
		if len(tarballs) != 1 {
			return fmt.Errorf("%s does not hold one archive of Linux", sources)
		}
		if err := extractDir(ctx, tarballs[0], d.source, source); err != nil {
			return err
		}
		tree := filepath.Join(root, "usr", "src", headers[0])
		if err := relocate(filepath.Join(tree, "Makefile"), root); err != nil {
			return err
		}
		argv := []string{"make", "-s", "-j2", "-C", tree, "M=" + source, d.option + "=m", "CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0", "modules"}
		if gently {
			argv = append([]string{"nice", "-n", "19"}, argv...)
		}
		if _, err := output(hostCommand(ctx, "", argv[0], argv[1:]...)); err != nil {
			return fmt.Errorf("%w\nif a program is missing, \"tests/run packages\" installs it", err)
		}
		return os.Rename(filepath.Join(source, d.file()), module)
	})
}

var (
	headerParts    = regexp.MustCompile(`linux-(headers-\S+-common|kbuild-[^\s,]+)`)
	packageVersion = regexp.MustCompile(`(?m)^Version: (\S+)`)
	leadingSeries  = regexp.MustCompile(`^\d+\.\d+`)
)

// buildPackages names the kernel's headers with what they need, and the source of the same version.
func (k *kernel) buildPackages(ctx context.Context, debian *archive) (headers []string, sources string, err error) {
	name := "linux-headers-" + k.release
	out, err := debian.run(ctx, "apt-cache", "show", "--no-all-versions", name)
	version := packageVersion.FindSubmatch(out)
	if version == nil {
		return nil, "", errors.Join(fmt.Errorf("apt has no %s: if Debian has replaced that kernel, remove %s", name, k.dir), err)
	}
	out, err = debian.run(ctx, "apt-cache", "depends", "--important", name)
	sources = fmt.Sprintf("linux-source-%s=%s", leadingSeries.FindString(k.release), version[1])
	return append([]string{name}, headerParts.FindAllString(string(out), -1)...), sources, err
}

// relocate has a Makefile of the headers, which finds their common half by an absolute path, look below root.
func relocate(makefile, root string) error {
	text, err := os.ReadFile(makefile)
	if err != nil {
		return err
	}
	return os.WriteFile(makefile, []byte(strings.ReplaceAll(string(text), "/usr/src/", root+"/usr/src/")), 0o644)
}

// extractDir copies the files of one directory of Linux out of its archive, and decompresses nothing beyond them.
func extractDir(ctx context.Context, tarball, dir, to string) error {
	if err := os.Mkdir(to, 0o755); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	xz := exec.CommandContext(ctx, "xz", "-dc", tarball)
	stream, err := xz.StdoutPipe()
	if err == nil {
		err = xz.Start()
	}
	if err != nil {
		return err
	}
	err = copyDir(tar.NewReader(stream), dir, to)
	stop()
	_ = xz.Wait() // killed just now; an earlier end has cut the stream short
	return err
}

func copyDir(files *tar.Reader, dir, to string) error {
	for found := false; ; {
		file, err := files.Next()
		if err != nil {
			return fmt.Errorf("look for %s in Linux's source: %w", dir, err)
		}
		_, name, _ := strings.Cut(file.Name, "/")
		if file.Typeflag != tar.TypeReg || path.Dir(name) != dir {
			if found {
				return nil
			}
			continue
		}
		found = true
		text, err := io.ReadAll(files)
		if err := errors.Join(err, os.WriteFile(filepath.Join(to, path.Base(name)), text, 0o644)); err != nil {
			return err
		}
	}
}

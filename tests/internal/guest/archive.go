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

// An archive reads the host's apt sources for one architecture. Its state is
// its own, so it needs no privileges, and the host's dpkg and apt stay as they are.
type archive struct {
	dir     string
	options []string // of every apt command
}

// aptConfig takes the directory and the architecture. The hooks that it clears act on the host.
const aptConfig = `Dir::State "%[1]s";
Dir::State::status "%[1]s/status";
Dir::Cache "%[1]s";
APT::Architecture "%[2]s";
#clear APT::Architectures;
APT::Architectures { "%[2]s"; };
#clear APT::Update;
Acquire::Languages "none";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
`

// openArchive fetches the lists of packages into dir, which it makes.
func openArchive(ctx context.Context, dir, arch string) (*archive, error) {
	err := errors.Join(
		os.MkdirAll(filepath.Join(dir, "lists", "partial"), 0o755),
		os.MkdirAll(filepath.Join(dir, "archives", "partial"), 0o755),
		os.WriteFile(filepath.Join(dir, "status"), nil, 0o644),
		os.WriteFile(filepath.Join(dir, "apt.conf"), fmt.Appendf(nil, aptConfig, dir, arch), 0o644),
	)
	a := &archive{dir: dir}
	if err == nil {
		_, err = a.run(ctx, "apt-get", "-qq", "update")
	}
	return a, err
}

// switchTo has the archive read another suite, from the mirror that the host uses.
func (a *archive) switchTo(ctx context.Context, suite string) error {
	out, err := a.run(ctx, "apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
	mirror, _, _ := strings.Cut(string(out), "\n")
	if mirror == "" {
		return errors.Join(errors.New("apt's sources reach no mirror of Debian's archive"), err)
	}
	sources := filepath.Join(a.dir, "sources.list")
	if err := os.WriteFile(sources, fmt.Appendf(nil, "deb %s %s main\n", mirror, suite), 0o644); err != nil {
		return err
	}
	a.options = []string{"-o", "Dir::Etc::SourceList=" + sources, "-o", "Dir::Etc::SourceParts=-"}
	_, err = a.run(ctx, "apt-get", "-qq", "update")
	return err
}

func (a *archive) run(ctx context.Context, program string, args ...string) ([]byte, error) {
	return output(hostCommand(ctx, filepath.Join(a.dir, "archives"), program, slices.Concat([]string{"-c", filepath.Join(a.dir, "apt.conf")}, a.options, args)...))
}

// unpack puts into root the files of the packages that an apt-get command
// downloads. None of their scripts runs.
func (a *archive) unpack(ctx context.Context, root string, command ...string) error {
	if _, err := a.run(ctx, "apt-get", append([]string{"-qq"}, command...)...); err != nil {
		return err
	}
	downloads := filepath.Join(a.dir, "archives")
	entries, err := os.ReadDir(downloads)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".deb" {
			continue
		}
		if _, err := output(hostCommand(ctx, downloads, "dpkg-deb", "-x", entry.Name(), root)); err != nil {
			return err
		}
	}
	return nil
}

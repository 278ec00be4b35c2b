package guest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
)

// kernelSeries lists the kernels that a guest can run, the default first.
var kernelSeries = []string{"6.12", "6.1"}

// Kernels lists the series of Linux that a guest can run, the default first.
func Kernels() []string { return kernelSeries }

// A kernel is one of Debian's kernel packages, unpacked but not installed.
type kernel struct {
	dir     string
	release string // as uname -r prints it
}

func (k *kernel) image() string      { return filepath.Join(k.dir, "vmlinux") }
func (k *kernel) modulesDir() string { return filepath.Join(k.dir, "lib", "modules") }

// openKernel returns the cached kernel of a series, and fetches it the first time.
func openKernel(ctx context.Context, cache, series, arch string) (*kernel, error) {
	k := &kernel{dir: filepath.Join(cache, "kernels", series+"-"+arch)}
	err := cached(cache, k.dir, func(dir string) error { return fetchKernel(ctx, series, arch, dir) })
	if err != nil {
		return nil, err
	}
	return k, k.readRelease()
}

func (k *kernel) readRelease() error {
	releases, err := os.ReadDir(k.modulesDir())
	if err != nil || len(releases) != 1 {
		return fmt.Errorf("%s does not hold one kernel's modules: remove it to fetch it again", k.dir)
	}
	k.release = releases[0].Name()
	return nil
}

// kernelPackage names the package with Debian's current kernel of a series.
func kernelPackage(ctx context.Context, debian archive, series, arch string) (string, error) {
	out, err := debian.run(ctx, "apt-cache", "depends", "linux-image-"+series+"-"+arch, "linux-image-"+arch)
	name := regexp.MustCompile(`linux-image-` + regexp.QuoteMeta(series) + `\.\S+-` + arch).Find(out)
	if name == nil {
		return "", errors.Join(errors.New("apt knows no such kernel: its sources must reach Debian 12's archive and security updates"), err)
	}
	return string(name), nil
}

func fetchKernel(ctx context.Context, series, arch, dir string) error {
	debian, err := openArchive(ctx, dir+".apt", arch)
	if err != nil {
		return err
	}
	name, err := kernelPackage(ctx, debian, series, arch)
	if err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "guest: fetching %s (only the first time)\n", name)
	if err := debian.unpack(ctx, dir, "download", name); err != nil {
		return err
	}
	if exists(filepath.Join(dir, "usr", "lib", "modules")) {
		if err := os.Symlink("usr/lib", filepath.Join(dir, "lib")); err != nil {
			return err
		}
	}
	k := &kernel{dir: dir}
	if err := k.readRelease(); err != nil {
		return err
	}
	if _, err := output(hostCommand(ctx, "", "depmod", "-b", dir, k.release)); err != nil {
		return err
	}
	packaged := filepath.Join(dir, "boot", "vmlinuz-"+k.release)
	if arch == "amd64" {
		return k.extractImage(ctx, packaged)
	}
	return os.Rename(packaged, k.image())
}

// extractImage takes the ELF kernel out of the bzImage. QEMU boots it through
// its PVH entry point, which spares an emulated guest seconds of decompressing.
func (k *kernel) extractImage(ctx context.Context, path string) error {
	bzImage, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	// Fields of the x86 boot protocol's header.
	const setupSectors, payloadOffset = 0x1f1, 0x248
	if len(bzImage) < payloadOffset+4 {
		return errors.New("the kernel image is cut short")
	}
	start := (int(bzImage[setupSectors])+1)*512 + int(binary.LittleEndian.Uint32(bzImage[payloadOffset:]))
	image, err := decompress(ctx, bzImage[min(start, len(bzImage)):])
	if err != nil {
		return err
	}
	if !bytes.HasPrefix(image, []byte("\x7fELF")) {
		return errors.New("the kernel image holds no ELF file compressed with xz or zstd")
	}
	return os.WriteFile(k.image(), image, 0o644)
}

// decompress returns the contents of the xz or zstd stream at the start of
// data, or data itself if there is none.
func decompress(ctx context.Context, data []byte) ([]byte, error) {
	var argv []string
	switch {
	case bytes.HasPrefix(data, []byte("\xfd7zXZ")):
		argv = []string{"xz", "-dc", "--single-stream"}
	case bytes.HasPrefix(data, []byte("\x28\xb5\x2f\xfd")):
		argv = []string{"zstd", "-dcf"}
	default:
		return data, nil
	}
	cmd := hostCommand(ctx, "", argv[0], argv[1:]...)
	cmd.Stdin = bytes.NewReader(data)
	return output(cmd)
}

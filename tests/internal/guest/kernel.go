package guest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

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

func fetchKernel(ctx context.Context, series, arch, dir string) error {
	debian, err := openArchive(ctx, dir+".apt", arch)
	if suite, _ := suiteOf(series); err == nil && suite != hostSuite {
		err = debian.switchTo(ctx, suite)
	}
	if err != nil {
		return err
	}
	names, err := kernelPackages(ctx, debian, series, arch)
	if err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "guest: fetching %s (only the first time)\n", names[0])
	if err := debian.unpack(ctx, dir, append([]string{"download"}, names...)...); err != nil {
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
	if !exists(packaged) { // recent packages keep it beside the modules
		packaged = filepath.Join(k.modulesDir(), k.release, "vmlinuz")
	}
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

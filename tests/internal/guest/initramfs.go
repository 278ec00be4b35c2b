package guest

import (
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// baseModules reach the host's files and carry the output. rdma_ucm brings in
// the user-space side of the RDMA stack.
var baseModules = []string{"virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "rdma_ucm"}

// checksumModule is what rxe asks the crypto API for, in the kernels that have it.
const checksumModule = "crc32_generic"

// initScript is the guest's first process. It assembles the root file system,
// then hands over to the job's main script.
const initScript = `#!/busybox sh
set -e
export PATH=/
/busybox mkdir /proc /lower /changes /new
/busybox mount -t proc proc /proc
for module in /module-*; do insmod $module; done
share() { mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,$1 $2 "$3"; }
share ro,cache=loose root /lower
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/lower,upperdir=/changes/upper,workdir=/changes/work root /new
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mount -t tmpfs run /new/run
mkdir -m 1777 /new/dev/shm /new/dev/pts /new/run/tmp /new` + jobMount + `
mount -t devpts pts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
share ro,cache=loose job /new` + jobMount + `
. /new` + jobMount + `/paths
if [ ! -d "/new$checkout/tests/guest" ]; then
	mkdir -p "/new$checkout"
	share ro,cache=loose checkout "/new$checkout"
fi
mkdir -p /new/lib/modules "/new$work"
share ro,cache=loose modules /new/lib/modules
share rw,cache=mmap work "/new$work"
exec switch_root /new /bin/sh ` + jobMount + `/main
`

// initramfs returns the path of an archive that holds initScript, the
// BusyBox of root, and the modules.
func (k *kernel) initramfs(ctx context.Context, cache, root string, modules []string) (string, error) {
	modules = slices.Concat(baseModules, modules)
	path := filepath.Join(k.dir, "initrd-"+cacheKey(append(modules, initScript)...))
	return path, cached(cache, path, func(path string) error {
		busybox, err := staticBusyBox(root)
		if err != nil {
			return err
		}
		files, err := k.moduleFiles(ctx, modules)
		if err != nil {
			return err
		}
		var archive cpio
		archive.add("init", []byte(initScript))
		archive.add("busybox", busybox)
		for i, file := range files {
			module, err := os.ReadFile(file)
			if err == nil {
				module, err = decompress(ctx, module)
			}
			if err != nil {
				return err
			}
			archive.add(fmt.Sprintf("module-%03d-%s", i, strings.TrimSuffix(filepath.Base(file), ".xz")), quickToLoad(module))
		}
		return os.WriteFile(path, archive.finish(), 0o644)
	})
}

func staticBusyBox(root string) ([]byte, error) {
	data, err := os.ReadFile(filepath.Join(root, "bin", "busybox"))
	if err != nil {
		return nil, err
	}
	file, err := elf.NewFile(bytes.NewReader(data))
	if err != nil || file.Section(".interp") != nil {
		return nil, errors.New("busybox is not a static program: install Debian's busybox-static")
	}
	return data, nil
}

// moduleFiles lists the files of modules and of their dependencies, in the order to load them.
func (k *kernel) moduleFiles(ctx context.Context, modules []string) ([]string, error) {
	if found, _ := filepath.Glob(filepath.Join(k.modulesDir(), "*", "kernel", "crypto", checksumModule+".ko*")); found == nil {
		modules = slices.DeleteFunc(slices.Clone(modules), func(name string) bool { return name == checksumModule })
	}
	args := append([]string{"-C", os.DevNull, "-d", k.dir, "-S", k.release, "--show-depends", "-a"}, modules...)
	out, err := output(hostCommand(ctx, "", "modprobe", args...))
	if err != nil {
		return nil, err
	}
	var files []string
	for line := range strings.Lines(string(out)) {
		if file, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod "); ok && !slices.Contains(files, file) {
			files = append(files, file)
		}
	}
	return files, nil
}

// quickToLoad cuts off a module's signature and hides its BTF type information.
// An emulated kernel spends longer checking those than loading the code.
func quickToLoad(module []byte) []byte {
	module = bytes.TrimSuffix(module, []byte("~Module signature appended~\n"))
	if i := bytes.LastIndex(module, []byte("\x00.BTF\x00")); i >= 0 {
		module[i+1] = '_'
	}
	return module
}

// cpio builds a flat archive of executable files in the "newc" format.
type cpio struct{ data []byte }

func (c *cpio) add(name string, contents []byte) {
	const mode, links = 0o100755, 1
	c.data = append(c.data, "070701"...)
	for _, field := range [13]int{1: mode, 4: links, 6: len(contents), 11: len(name) + 1} {
		c.data = fmt.Appendf(c.data, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), contents} {
		c.data = append(c.data, part...)
		c.data = append(c.data, make([]byte, -len(c.data)&3)...)
	}
}

func (c *cpio) finish() []byte {
	c.add("TRAILER!!!", nil)
	return c.data
}

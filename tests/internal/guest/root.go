package guest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// rootPackages are what the scripts and tests run in a guest, and what the C peers are built against.
var rootPackages = []string{
	"base-files", "busybox-static", "dash", "coreutils", "grep", "sed", "util-linux", "kmod", "iproute2",
	"libc-bin", "bash", // ldd is a script for bash
	"bash-completion", "bsdutils", // for the tests of completion, and for script, which gives a command a terminal
	"libibverbs-dev", "ibverbs-providers", "ibverbs-utils", "librdmacm-dev", "rdmacm-utils",
	"libfabric-dev", "libfabric-bin", "libucx-dev", "perftest", "curl",
}

// rootFiles stand in for what the packages' scripts would have written.
var rootFiles = map[string]string{
	"etc/passwd": "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/usr/sbin/nologin\n",
	"etc/group":  "root:x:0:\nnogroup:x:65534:\n",
	"etc/hosts":  "127.0.0.1 localhost\n::1 localhost\n",
}

// openRoot returns the directory that a guest sees as "/". That is the host's
// own where its programs can run, and otherwise a small Debian, fetched the first time.
func openRoot(ctx context.Context, cache, arch string) (string, error) {
	if arch == hostArch {
		return "/", nil
	}
	root := filepath.Join(cache, "roots", arch+"-"+cacheKey(fmt.Sprint(rootPackages, rootFiles)))
	return root, cached(cache, root, func(root string) error {
		fmt.Fprintf(os.Stderr, "guest: fetching Debian's programs for %s (only the first time)\n", arch)
		debian, err := openArchive(ctx, root+".apt", arch)
		if err != nil {
			return err
		}
		install := append([]string{"install", "--download-only", "--no-install-recommends"}, rootPackages...)
		if err := debian.unpack(ctx, root, install...); err != nil {
			return err
		}
		for name, text := range rootFiles {
			err = errors.Join(err, os.WriteFile(filepath.Join(root, name), []byte(text), 0o644))
		}
		return err
	})
}

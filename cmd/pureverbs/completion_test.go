package main

import (
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestDeviceChoices(t *testing.T) {
	devices := []uverbs.DeviceInfo{
		{Name: "mlx5_0", Driver: "mlx5", Netdev: "eth0"}, {Name: "mlx5_1", Driver: "mlx5", Netdev: "eth\x1b"}, {Name: "efa_0", Driver: "efa"}, {Name: "mlx5\n9"},
	}
	first, second, third := "mlx5_0\tmlx5 on eth0", "mlx5_1\tmlx5 on eth\\x1b", "efa_0\tefa"
	for _, test := range []struct {
		typed string
		list  bool
		want  []string
	}{
		{"", false, []string{first, second, third}},
		{"ml", true, []string{first, second}},
		{"e", false, []string{third}},
		{"et", false, []string{"eth0\tleads to mlx5_0"}},
		{"mlx5_0,", true, []string{"mlx5_0,mlx5_1", "mlx5_0,efa_0"}},
		{"efa_0,eth0,m", true, []string{"efa_0,eth0,mlx5_1"}},
		{"mlx5_0,", false, nil},
		{"x", true, nil},
	} {
		if got := deviceChoices(devices, test.typed, test.list); !slices.Equal(got, test.want) {
			t.Errorf("%q completes to %q, want %q", test.typed, got, test.want)
		}
	}
}

func TestFilesAreOfferedOnlyForPaths(t *testing.T) {
	const files, noFiles = ":0\n", ":4\n"
	for line, want := range map[string]string{
		"cast ": files, "cast --members ": files, "cast --rank ": noFiles, "cast -d ": noFiles,
		"doctor ": noFiles, "pingpong --ib-dev ": noFiles, "bench write_bw -s ": noFiles, "link del ": noFiles,
	} {
		if got := execute(t.Context(), strings.Split("__complete "+line, " ")...); !strings.HasSuffix(got.stdout, want) {
			t.Errorf("%q: got %+v, want the directive %q", line, got, want)
		}
	}
	execute(t.Context(), "__complete", "coun").want(t, 0, "counters\t")
}

func TestLinkAddCompletesInterfaces(t *testing.T) {
	interfaces, err := net.Interfaces()
	expect.OK(t, err)
	execute(t.Context(), "__complete", "link", "add", "rxe0", "").want(t, 0, interfaces[0].Name+"\t")
	if got := execute(t.Context(), "__complete", "link", "add", ""); got.stdout != ":4\n" {
		t.Errorf("the name of a new device completes to %q", got.stdout)
	}
}

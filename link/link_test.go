package link

import (
	"io/fs"
	"path"
	"strconv"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func TestNames(t *testing.T) {
	for name, text := range map[string]string{
		"":                      "not a device name",
		"..":                    "not a device name",
		strings.Repeat("x", 64): "shorten it to 63",
		"rxe%d":                 "cannot hold",
		"a/b":                   "cannot hold",
		"rxe 0":                 "cannot hold",
		"rxe0\r":                "cannot hold",
		"rxe0\x00x":             "cannot hold",
		"rxe\xff":               "cannot hold",
	} {
		expect.Error(t, checkName(name), fs.ErrInvalid, text)
	}
	for _, name := range []string{"rxe0", "rxe_eth0.1-a", "é", strings.Repeat("x", 63)} {
		if err := checkName(name); err != nil {
			t.Errorf("checkName(%q) = %v", name, err)
		}
	}
}

// The kernel takes a name as a format, cuts it short, and makes a directory of it.
func FuzzName(f *testing.F) {
	for _, seed := range []string{"rxe0", "rxe%d", "../x", "é", "a\x1b[2J", strings.Repeat("x", 64)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if err := checkName(name); err != nil {
			expect.Error(t, err, fs.ErrInvalid)
			return
		}
		unquoted := strings.NewReplacer(`\\`, `\`, `\"`, `"`).Replace(strconv.Quote(name))
		if len(name) > 63 || strings.Contains(name, "%") || len(strings.Fields(name)) != 1 || path.Join("/d", name) != "/d/"+path.Base(name) ||
			path.Base(name) != name || unquoted != `"`+name+`"` {
			t.Errorf("%q was accepted", name)
		}
	})
}

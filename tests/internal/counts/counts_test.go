package counts

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func ExampleRecord_Judge() {
	record := Record{{Name: "read", Ours: 400, C: 500}}
	fmt.Println(record.Judge(Row{Name: "read", Ours: 419, C: 500}))
	fmt.Println(record.Judge(Row{Name: "read", Ours: 421, C: 500}))
	// Output:
	// <nil>
	// read: the ratio to C is 0.842 (421.0 to 500.0 instructions), which is 5.2% worse than the recorded 0.800 (400.0 to 500.0)
}

func TestJudge(t *testing.T) {
	record := Record{{Name: "read", Ours: 400, C: 500}}
	expect.OK(t, record.Judge(Row{Name: "read", Ours: 100, C: 500}))
	expect.OK(t, record.Judge(Row{Name: "read", Ours: 800, C: 1000}))
	expect.Text(t, record.Judge(Row{Name: "read", Ours: 400, C: 470}), "worse")
	expect.Text(t, record.Judge(Row{Name: "read", Ours: 100, C: 500, Allocations: 1.0 / 64}), "allocations")
	allocating := Record{{Name: "read", Ours: 400, C: 500, Allocations: 15}}
	expect.OK(t, allocating.Judge(allocating[0]))
	expect.Text(t, allocating.Judge(Row{Name: "read", Ours: 400, C: 500, Allocations: 16}), "allocations")
	expect.OK(t, record.Judge(Row{Name: "read", Ours: 490, C: 500, Concurrent: true}))
	expect.Text(t, record.Judge(Row{Name: "read", Ours: 510, C: 500, Concurrent: true}), "worse")
	expect.Text(t, record.Judge(Row{Name: "write", Ours: 100, C: 500}), "no record")
	expect.Text(t, record.Judge(Row{Name: "read"}), "no instructions")
}

func TestCovers(t *testing.T) {
	record := Record{{Name: "read"}, {Name: "write"}}
	expect.OK(t, record.Covers([]string{"write", "read"}))
	expect.Text(t, record.Covers([]string{"read", "send"}), "send: the row has no record", "write: the row is recorded, but missing")
}

func TestFiles(t *testing.T) {
	path := filepath.Join(t.TempDir(), "record.tsv")
	record := Record{{Name: "read, alone", Goal: 1, Ours: 400.5, C: 500, Way: "wr, poll_cq", SingleGoroutine: 390, LockFreeC: 480, Allocations: 0.25, Doorbells: 9}}
	expect.OK(t, record.Write(path))
	text, err := os.ReadFile(path)
	expect.OK(t, err)
	readWith := func(old, replacement string) (Record, error) {
		expect.OK(t, os.WriteFile(path, []byte(strings.ReplaceAll(string(text), old, replacement)), 0o644))
		return Read(path)
	}
	if got, err := readWith("\n", "\r\n\r\n"); err != nil || !slices.Equal(got, record) {
		t.Errorf("got %v, %v; want %v", got, err, record)
	}
	for _, damage := range [][3]string{{"400.5", "fast", "read, alone"}, {"500", "0", "not positive"}, {"\t390", "", "line 2"}, {"goal", "aim", "columns"}} {
		_, err := readWith(damage[0], damage[1])
		expect.Text(t, err, damage[2])
	}
}

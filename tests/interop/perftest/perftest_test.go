//go:build kernel

package perftest

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/process"
)

var tests = strings.Fields("send_bw write_bw read_bw atomic_bw send_lat write_lat read_lat atomic_lat")

// listening reads the kernel's tables, since a server takes any connection for its client.
func listening(port int) bool {
	row := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port))
	return slices.ContainsFunc([]string{"/proc/net/tcp", "/proc/net/tcp6"}, func(name string) bool {
		table, _ := os.ReadFile(name)
		return row.Match(table)
	})
}

func devices(t *testing.T) (first, last string) {
	names := strings.Split(os.Getenv("PUREVERBS_TEST_DEVICES"), ",")
	if names[0] == "" {
		t.Fatal("PUREVERBS_TEST_DEVICES is not set: run this test through tests/guest")
	}
	return names[0], names[len(names)-1]
}

const (
	ours  = "pureverbs bench "
	stock = "ib_"
)

var lastPort = 19000

// startPair starts a server and a client, each of which is ours or stock.
func startPair(t *testing.T, serverKind, clientKind, test string) (server, client *process.Process) {
	t.Helper()
	first, last := devices(t)
	lastPort++
	server = process.Start(t, fmt.Sprintf("%s%s -F -p %d -d %s", serverKind, test, lastPort, first))
	server.Await("it listened", func() bool { return listening(lastPort) })
	return server, process.Start(t, fmt.Sprintf("%s%s -F -p %d -d %s 127.0.0.1", clientKind, test, lastPort, last))
}

// A table is the headings and the rows of an output, split into words.
type table struct {
	headings string
	rows     [][]string
}

func parseTable(output string) (t table) {
	for line := range strings.Lines(output) {
		if strings.HasPrefix(line, " #bytes") {
			t.headings = line
		} else if words := strings.Fields(line); t.headings != "" && len(words) >= 4 && strings.Trim(words[0], "0123456789") == "" {
			t.rows = append(t.rows, words)
		}
	}
	return t
}

// bothRoles runs a test against stock perftest, and checks that the client's last row starts with want.
func bothRoles(t *testing.T, test, want string) {
	for _, role := range []struct{ name, server, client string }{{"server", ours, stock}, {"client", stock, ours}} {
		t.Run(test+" as "+role.name, func(t *testing.T) {
			serving, asking := startPair(t, role.server, role.client, test)
			client, server := parseTable(asking.Wait(0)), parseTable(serving.Wait(0))
			if len(client.rows) == 0 {
				t.Fatal("the client printed no result")
			}
			last := client.rows[len(client.rows)-1]
			if !strings.HasPrefix(strings.Join(last, " "), want+" ") {
				t.Errorf("the client's last row is %v, want one that starts with %s", last, want)
			}
			checkServer(t, test, server, client)
		})
	}
}

func checkServer(t *testing.T, test string, server, client table) {
	if strings.HasPrefix(test, "read_lat") || strings.HasPrefix(test, "atomic_lat") {
		if server.headings != "" {
			t.Error("a server that measures nothing printed a table")
		}
		return
	}
	if server.headings != client.headings || len(server.rows) == 0 {
		t.Fatalf("the server has %d rows under %q, and the client's headings are %q", len(server.rows), server.headings, client.headings)
	}
	got, want := server.rows[len(server.rows)-1], client.rows[len(client.rows)-1]
	if len(got) != len(want) {
		t.Fatalf("the server's row %v has other columns than the client's %v", got, want)
	}
	same := 2 // size and iterations
	switch reported := strings.Contains(test, "_bw") && !strings.HasPrefix(test, "send"); {
	case reported && !strings.Contains(test, " -b"):
		same = len(want) // the server prints the client's figures
	case strings.Contains(test, " -D"):
		same = 1
	}
	if !slices.Equal(got[:same], want[:same]) {
		t.Errorf("the server's row %v and the client's %v differ in the first %d columns", got, want, same)
	}
}

func TestEveryTestAgainstStock(t *testing.T) {
	for _, test := range tests {
		size := "65536"
		if strings.HasPrefix(test, "atomic") {
			size = "8"
		} else if strings.HasSuffix(test, "_lat") {
			size = "2"
		}
		bothRoles(t, test+" -n 12", size+" 12")
	}
}

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("-short runs only TestEveryTestAgainstStock")
	}
}

func TestFlagsAgainstStock(t *testing.T) {
	skipIfShort(t)
	for _, c := range [][2]string{
		{"write_bw -b -q 3 -n 70 -s 100 -c UC -Q 4 -t 16", "100 210"},
		{"read_bw -b -n 16 -l 4 -s 1K -m 512 --report_gbits", "1024 16"},
		{"send_bw -b -q 2 -n 12 -s 2K -r 8", "2048 24"},
		{"send_bw -a -c UD -m 256 -n 6", "256 6"},
		{"read_lat -e -n 6 -s 5000", "5000 6"},
		{"write_lat -l 1 --iter 7 --siz=3 --retry_count 7 --use_old_post", "3 7"},
		{"write_bw -D 1 -s 256 -t 4", "256"},
	} {
		bothRoles(t, c[0], c[1])
	}
}

func TestOutputAgainstStock(t *testing.T) {
	skipIfShort(t)
	stockServer, client := startPair(t, stock, ours, "write_bw -n 12 --report_gbit --output bandwidth")
	if got, want := client.Wait(0), stockServer.Wait(0); got != want || !regexp.MustCompile(`^\d+\.\d{6}\n$`).MatchString(got) {
		t.Errorf("we print %q, and perftest prints the same figure as %q", got, want)
	}
}

func TestLoopbackJSON(t *testing.T) {
	skipIfShort(t)
	device, _ := devices(t)
	var report struct {
		Test     string
		Settings struct{ Device string }
		Results  []struct {
			Bytes, Iterations int
			Latency           struct {
				Min float64 `json:"min_usec"`
			}
		}
	}
	output := process.Start(t, ours+"send_lat --loopback --json -e -c uc -n 10 -s 1k -d "+device).Wait(0)
	if err := json.Unmarshal([]byte(output), &report); err != nil {
		t.Fatal(err)
	}
	if report.Test != "send_lat" || report.Settings.Device != device || len(report.Results) != 1 {
		t.Fatalf("report %+v", report)
	}
	if r := report.Results[0]; r.Bytes != 1024 || r.Iterations != 10 || r.Latency.Min <= 0 {
		t.Errorf("result %+v", r)
	}
}

func TestInterruptEndsBothSides(t *testing.T) {
	skipIfShort(t)
	server, client := startPair(t, ours, ours, "send_lat -D 1000")
	client.AwaitText("#bytes")
	client.Signal(os.Interrupt)
	client.Wait(130)
	server.Wait(1, "the peer went away")
}

//go:build kernel && mlx5

package stock

import (
	"encoding/binary"
	"fmt"
	"io"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
)

func delay(t *testing.T) {
	was, err := control.SetDelay(true)
	expect.OK(t, err)
	t.Cleanup(func() {
		_, err := control.SetDelay(was)
		expect.OK(t, err)
	})
}

// converse starts a feature that prints its QP's number first. The returned wait ends it.
func converse(t *testing.T, feature string) (qpn uint32, in io.Writer, out io.Reader, wait func()) {
	cmd := command(t, "features "+feature)
	input, err := cmd.StdinPipe()
	expect.OK(t, err)
	out, err = cmd.StdoutPipe()
	expect.OK(t, err)
	expect.OK(t, cmd.Start())
	_, err = fmt.Fscanln(out, &qpn)
	expect.OK(t, err)
	return qpn, input, out, func() {
		input.Close()
		if rest, _ := io.ReadAll(out); cmd.Wait() != nil {
			t.Fatalf("features %s failed: %s", feature, rest)
		}
	}
}

func TestRecordCountAndInject(t *testing.T) {
	qpn, in, out, wait := converse(t, "steered")
	write := func(wantStatus, wantVendor int) {
		t.Helper()
		fmt.Fprintln(in)
		var status, vendor int
		if _, err := fmt.Fscanln(out, &status, &vendor); err != nil || status != wantStatus || vendor != wantVendor {
			t.Fatalf("status %d, vendor error %d, %v; want %d and %d", status, vendor, err, wantStatus, wantVendor)
		}
	}
	const remoteOperationSyndrome, remoteOperationStatus, vendor, opWrite = 0x14, 11, 0x42, 8
	write(0, 0)
	expect.OK(t, control.StartRecording(qpn))
	write(0, 0)
	expect.OK(t, control.StopRecording(qpn))
	expect.OK(t, control.InjectError(qpn, remoteOperationSyndrome, vendor))
	write(remoteOperationStatus, vendor)
	if counts, err := control.Counters(qpn); err != nil || counts.Doorbells != 3 || counts.Requests != 3 {
		t.Errorf("counts %+v, %v; want 3 doorbells and requests", counts, err)
	}
	wait()

	recording, err := control.TakeRecording(qpn)
	expect.OK(t, err)
	if s := recording.Sends; len(s) != 1 || binary.BigEndian.Uint64(s[0]) != (1<<8|opWrite)<<32|uint64(qpn)<<8|2 {
		t.Errorf("recorded %x, want the second write alone", s)
	}
}

func TestFatalErrorAndRecovery(t *testing.T) {
	for range 2 { // by default the kernel would give up the second time
		_, _, _, wait := converse(t, "fatal")
		expect.OK(t, control.Fatal())
		wait()
		expect.OK(t, control.AwaitRestart(t.Context()))
		run(t, "mlx5-up")
	}
	run(t, "exact 50")
}

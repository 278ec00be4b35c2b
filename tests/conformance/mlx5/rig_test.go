//go:build kernel && mlx5

package mlx5

import (
	"os/exec"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// A loop is a queue pair that is connected to itself. It ends with its device.
type loop struct {
	t              testing.TB
	pd             *uverbs.PD
	region         *uverbs.MR
	sendCQ, recvCQ *uverbs.CQ
	qp             *uverbs.QP
}

const everyRight = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic

func newLoop(t testing.TB, device *uverbs.Device, cq uverbs.CQConfig, qp uverbs.QPConfig) *loop {
	t.Helper()
	l := &loop{t: t}
	var err error
	l.pd, err = device.NewPD()
	expect.OK(t, err)
	l.region, err = l.pd.Alloc(8192, everyRight)
	expect.OK(t, err)
	l.sendCQ, err = device.NewCQ(cq)
	expect.OK(t, err)
	l.recvCQ, err = device.NewCQ(cq)
	expect.OK(t, err)
	qp.SendCQ, qp.RecvCQ = l.sendCQ, l.recvCQ
	l.qp, err = l.pd.NewQP(qp)
	expect.OK(t, err)
	expect.OK(t, l.qp.Connect(l.qp.Endpoint(), uverbs.ConnectConfig{}))
	return l
}

func defaultLoop(t testing.TB) *loop {
	t.Helper()
	return newLoop(t, testbed.One(t).Device, uverbs.CQConfig{}, uverbs.QPConfig{})
}

func (l *loop) write(id uint64) work.Send {
	return work.Send{ID: id, Op: work.OpWrite, Remote: l.region.Remote(), Inline: []byte("8 bytes!")}
}

func (l *loop) post(reqs ...work.Send) {
	l.t.Helper()
	_, err := l.qp.PostSend(reqs...)
	expect.OK(l.t, err)
}

func (l *loop) await(cq *uverbs.CQ, count int) []work.Completion {
	l.t.Helper()
	completions := make([]work.Completion, count)
	for got := 0; got < count; {
		n, err := cq.Poll(completions[got:])
		if n == 0 && err == nil {
			n, err = cq.Wait(testbed.Context(l.t), completions[got:])
		}
		expect.OK(l.t, err)
		got += n
	}
	return completions
}

// succeed awaits completions that must all be successes.
func (l *loop) succeed(cq *uverbs.CQ, count int) []work.Completion {
	l.t.Helper()
	completions := l.await(cq, count)
	for i := range completions {
		if err := completions[i].Err(); err != nil {
			l.t.Fatal(err)
		}
	}
	return completions
}

func run(t testing.TB, program string, args ...string) string {
	t.Helper()
	output, err := exec.CommandContext(testbed.Context(t), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, output)
	}
	return string(output)
}

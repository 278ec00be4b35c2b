package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/work"
)

var programmersWords = regexp.MustCompile(`post |buffer|key|region|QP|queue pair|Config|close `)

func TestCastGivesNoAdviceForProgrammers(t *testing.T) {
	for status := work.StatusLocalLength; status <= work.StatusGeneral; status++ {
		for _, op := range []work.Op{work.OpSend, work.OpRecv} {
			cause := &group.MemberError{Rank: 2, Err: &work.StatusError{Op: op, Status: status}}
			err := explainCastFault(fmt.Errorf("receive: %w", cause))
			expect.Error(t, err, status, "member 2: ", status.String(), "`pureverbs doctor`")
			if programmersWords.MatchString(err.Error()) {
				t.Errorf("cast says: %v", err)
			}
		}
	}
	if err := explainCastFault(io.ErrShortWrite); err != io.ErrShortWrite {
		t.Errorf("an error of the disk becomes %v", err)
	}
}

func TestCastAcrossACutLink(t *testing.T) {
	nodes, ctx := testbed.InProcess(t, 2), testbed.Context(t)
	configs := testgroup.Configs(nodes, group.Config{})
	receiver := castJob{config: configs[1], path: filepath.Join(t.TempDir(), "file"), progress: io.Discard}
	received := make(chan error, 1)
	go func() {
		_, err := receiver.run(ctx)
		received <- err
	}()
	root, err := group.Join(ctx, configs[0])
	expect.OK(t, err)
	defer root.Close()
	multicast, err := root.NewMulticast(ctx, group.MulticastConfig{MaxMessage: castPieceSize})
	expect.OK(t, err)
	expect.OK(t, multicast.Send(ctx, castHeader{0o600, 3}.bytes()))
	testbed.Cut(t, nodes[0], nodes[1])

	err = <-received
	expect.Error(t, err, work.StatusRetryExceeded, "member 0: it does not answer")
	if _, statErr := os.Stat(receiver.path); programmersWords.MatchString(err.Error()) || !errors.Is(statErr, os.ErrNotExist) {
		t.Errorf("cast says %v, and of its file the system says %v", err, statErr)
	}
}

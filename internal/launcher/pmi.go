package launcher

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
)

// Hydra, MPICH's mpiexec, gives each process a socket on which it speaks PMI-1: lines of KEY=VALUE words.
// Hydra ends the job if a process speaks and then exits without "finalize", and it closes the socket after
// "finalize". A process therefore holds one whole conversation, and remembers the outcome.

type hydraAnswer struct {
	jobName string
	host    string // of rank 0
}

var hydra struct {
	sync.Mutex
	socket *os.File // kept, so that no finalizer closes a descriptor that may not be Hydra's
	answer hydraAnswer
	err    error
}

func askHydra(ctx context.Context, fd, rank int, ownHost string) (hydraAnswer, error) {
	hydra.Lock()
	defer hydra.Unlock()
	if hydra.socket == nil {
		hydra.socket = os.NewFile(uintptr(fd), "PMI_FD")
		hydra.answer, hydra.err = converseOn(ctx, hydra.socket, rank, ownHost)
	}
	if hydra.err != nil {
		return hydraAnswer{}, fmt.Errorf("ask MPICH's mpiexec for the host of rank 0, through PMI_FD=%d: %w; mpiexec answers only the first "+
			"program of each rank, and only once all ranks ask; a later one must be given the meeting point and the job's ID", fd, hydra.err)
	}
	return hydra.answer, nil
}

func converseOn(ctx context.Context, socket *os.File, rank int, ownHost string) (hydraAnswer, error) {
	conn, err := net.FileConn(socket)
	if err != nil {
		return hydraAnswer{}, err
	}
	defer conn.Close()
	if _, local := conn.(*net.UnixConn); !local {
		return hydraAnswer{}, errors.New("that descriptor is not mpiexec's socket")
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	answer, err := converse(conn, rank, ownHost)
	if err != nil {
		return answer, cmp.Or(ctx.Err(), err)
	}
	return answer, nil
}

func converse(conn io.ReadWriter, rank int, ownHost string) (answer hydraAnswer, err error) {
	const key = "pureverbs-hub"
	pmi := pmiClient{requests: conn, replies: bufio.NewScanner(conn)}
	pmi.call("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")
	answer.jobName = pmi.call("cmd=get_my_kvsname", "my_kvsname")["kvsname"]
	entry := "kvsname=" + answer.jobName + " key=" + key
	if rank == 0 {
		pmi.call("cmd=put "+entry+" value="+ownHost, "put_result")
	}
	pmi.call("cmd=barrier_in", "barrier_out")
	answer.host = pmi.call("cmd=get "+entry, "get_result")["value"]
	pmi.call("cmd=finalize", "finalize_ack")
	return answer, pmi.err
}

// A pmiClient does nothing more after its first error.
type pmiClient struct {
	requests io.Writer
	replies  *bufio.Scanner
	err      error
}

func (c *pmiClient) call(request, wantReply string) map[string]string {
	if c.err == nil {
		_, c.err = io.WriteString(c.requests, request+"\n")
	}
	if c.err == nil && !c.replies.Scan() {
		c.err = cmp.Or(c.replies.Err(), io.ErrUnexpectedEOF)
	}
	if c.err != nil {
		return nil
	}
	reply := map[string]string{}
	for word := range strings.FieldsSeq(c.replies.Text()) {
		key, value, _ := strings.Cut(word, "=")
		reply[key] = value
	}
	if reply["cmd"] != wantReply || cmp.Or(reply["rc"], "0") != "0" {
		c.err = fmt.Errorf("it answered %.100q to %q", c.replies.Text(), request)
	}
	return reply
}

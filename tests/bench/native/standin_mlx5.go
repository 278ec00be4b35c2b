//go:build system && cgo && linux

package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/work"
)

var be = binary.BigEndian

const (
	blockSize       = 64 // of the send ring, and of a completion
	registerOffset  = 0x800
	registerSize    = 512
	registersPerUAR = 2
	segmentSize     = 16
)

var mlx5Opcodes = [...]byte{work.OpWrite: 0x08, work.OpSend: 0x0a, work.OpRead: 0x10, work.OpFetchAdd: 0x12}

// mlx5Size returns the size of a send WQE. Every kind takes one block or two, so none wraps round the ring.
func mlx5Size(k kind) (segments, blocks uint32) {
	segments = 1 + uint32(k.sges)
	if k.sges == 0 {
		segments += uint32(4+k.length+segmentSize-1) / segmentSize
	}
	if k.hasRemote() {
		segments++
	}
	if k.op == work.OpFetchAdd {
		segments++
	}
	return segments, (segments*segmentSize + blockSize - 1) / blockSize
}

// An mlx5Device is a ConnectX with BlueFlame.
type mlx5Device struct {
	machine *machine

	sendRing, recvRing, cqRing []byte
	qpRecord, cqRecord         []byte
	registers                  []byte
	recvSize, userIndex        uint32
	fetched, finished          uint32 // requests
	completed                  uint32 // completions
}

func (d *mlx5Device) answer(r request) error {
	switch r.method() {
	case method{abi.ObjectDevice, abi.MethodGetContext}:
		reply(r, abi.AttrUHWOut, abi.MLX5AllocUContextResp{
			QPTabSize: 1 << 18, BFRegSize: registerSize, CacheLineSize: 64, MaxSQDescSz: 1024, MaxRQDescSz: 512, MaxSendWQEBB: 1 << 15,
			MaxRecvWR: 1 << 15, NumPorts: 1, CQEVersion: 1, EthMinInline: 1, LogUARSize: 12, NumUARsPerPage: 1,
		})
	case method{abi.MLX5ObjectUAR, abi.MLX5MethodUARObjAlloc}:
		page, offset, err := d.machine.offer(unix.Getpagesize())
		reply(r, abi.MLX5AttrUARObjAllocMmapOffset, offset)
		reply(r, abi.MLX5AttrUARObjAllocMmapLength, uint32(len(page)))
		reply(r, abi.MLX5AttrUARObjAllocPageID, uint32(len(d.machine.mappings)-1))
		return err
	case method{abi.ObjectCQ, abi.MethodCQCreate}:
		in := read[abi.MLX5CreateCQ](r, abi.AttrUHWIn)
		if in.CQESize != blockSize {
			return unix.EINVAL
		}
		d.cqRing, d.cqRecord = memoryAt(in.BufAddr, (read[uint32](r, abi.AttrCreateCQCQE)+1)*blockSize), memoryAt(in.DBAddr, 8)
	case method{abi.ObjectQP, abi.MethodQPCreate}:
		in := read[abi.MLX5CreateQP](r, abi.AttrUHWIn)
		d.recvSize, d.userIndex, d.qpRecord = 1<<in.RQWQEShift, in.UIDX, memoryAt(in.DBAddr, 8)
		d.recvRing = memoryAt(in.BufAddr, in.RQWQECount*d.recvSize)
		d.sendRing = memoryAt(in.BufAddr+uint64(len(d.recvRing)), in.SQWQECount*blockSize)
		d.registers = d.machine.mappings[in.BFRegIndex][registerOffset:][:registersPerUAR*registerSize]
	}
	return nil
}

// entry returns an entry of a ring whose size is a power of two.
func entry(ring []byte, index, size uint32) []byte {
	return ring[index*size&uint32(len(ring)-1):][:size]
}

func (d *mlx5Device) announced(w workload) error {
	record, want := d.qpRecord, d.fetched+lapRequests
	if !w.receives() {
		_, blocks := mlx5Size(w.kind)
		record, want = d.qpRecord[4:], want*blocks
	}
	if got := be.Uint32(record); got != want&0xffff {
		return fmt.Errorf("the doorbell record counts %d entries, want %d", got, want&0xffff)
	}
	if !w.receives() && !d.takeDoorbell(w) {
		return errors.New("the last request did not reach a register")
	}
	return nil
}

// takeDoorbell looks for the lap's last request in the registers: all of a lone one, and else its start.
func (d *mlx5Device) takeDoorbell(w workload) (found bool) {
	_, blocks := mlx5Size(w.kind)
	last := entry(d.sendRing, d.fetched+lapRequests-1, blocks*blockSize)
	if w.batch > 1 {
		last = last[:8]
	}
	for offset := 0; offset < len(d.registers); offset += registerSize / 2 {
		found = found || bytes.HasPrefix(d.registers[offset:], last)
		clear(d.registers[offset:][:blocks*blockSize])
	}
	return found
}

func (d *mlx5Device) take(w workload, _ int) (q wqe, err error) {
	var raw []byte
	if w.receives() {
		raw = entry(d.recvRing, d.fetched, d.recvSize)
		q = wqe{op: work.OpRecv, signalled: true}
		q.readData(raw)
	} else {
		_, blocks := mlx5Size(w.kind)
		raw = entry(d.sendRing, d.fetched, blocks*blockSize)
		q, err = decodeMLX5Send(raw, w.kind, uint16(d.fetched*blocks))
	}
	clear(raw)
	d.fetched++
	return q, err
}

// decodeMLX5Send fails unless the control segment is that of a request of the kind.
func decodeMLX5Send(raw []byte, k kind, index uint16) (wqe, error) {
	const signalled = 0x08 << 32
	segments, _ := mlx5Size(k)
	control, flags := uint64(index)<<40|uint64(mlx5Opcodes[k.op])<<32|queuePair<<8|uint64(segments), be.Uint64(raw[8:])
	if be.Uint64(raw) != control || flags&^signalled != 0 {
		return wqe{}, fmt.Errorf("its control segment is %x, which should start with %016x", raw[:segmentSize], control)
	}
	q, rest := wqe{op: k.op, signalled: flags == signalled}, raw[segmentSize:segments*segmentSize]
	if k.hasRemote() {
		q.remoteAddress, q.remoteKey, rest = be.Uint64(rest), be.Uint32(rest[8:]), rest[segmentSize:]
	}
	if k.op == work.OpFetchAdd {
		q.addend, rest = be.Uint64(rest), rest[segmentSize:]
	}
	q.readData(rest)
	return q, nil
}

func (q *wqe) readData(raw []byte) {
	const inlineMark = 1 << 31
	if length := be.Uint32(raw); length&inlineMark != 0 {
		q.length = length &^ inlineMark
		copy(q.inline[:min(q.length, mostInline)], raw[4:])
		return
	}
	for i := range len(raw) / segmentSize {
		segment := raw[i*segmentSize:]
		q.sges[i] = work.SGE{Len: be.Uint32(segment), Key: be.Uint32(segment[4:]), Addr: be.Uint64(segment[8:])}
		q.length += q.sges[i].Len
	}
}

func (d *mlx5Device) complete(w workload) error {
	if got, want := be.Uint32(d.cqRecord), d.completed&0xffffff; got != want {
		return fmt.Errorf("the CQ's record counts %d completions, want %d", got, want)
	}
	const received = 2 << 4
	var model [blockSize]byte
	be.PutUint32(model[32:], d.userIndex)
	be.PutUint32(model[44:], uint32(w.length))
	be.PutUint32(model[56:], queuePair)
	stride := uint32(1)
	if w.receives() {
		model[63] = received
	} else {
		model[56] = mlx5Opcodes[w.op]
		_, stride = mlx5Size(w.kind)
	}
	for i := range lapRequests {
		index := d.finished * stride
		d.finished++
		if !w.signalled(i) {
			continue
		}
		raw := entry(d.cqRing, d.completed, blockSize)
		copy(raw, model[:])
		be.PutUint16(raw[60:], uint16(index))
		if d.completed*blockSize&uint32(len(d.cqRing)) != 0 {
			raw[63] |= 1 // the parity of the ring's lap
		}
		d.completed++
	}
	return nil
}

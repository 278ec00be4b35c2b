//go:build !linux

package socket

import "syscall"

const seesAcks = false

func querySendQueue(syscall.Conn, bool) sendQueue { return sendQueue{} }

func shutDownWriting(syscall.Conn) bool { return false }

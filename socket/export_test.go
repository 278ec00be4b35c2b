package socket

import "errors"

// Abort ends an RDMA stream as the death of its process would: without a word to the peer.
func Abort(c *Conn) { c.rdma.conn.Fail(errors.New("aborted by a test")) }

package s3rdma

import (
	"bufio"
	"cmp"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// put serves a PUT. If refusal is not nil, it declines the token for that reason.
func (x *exchange) put(token Token, refusal error) {
	if x.hasEmptyChunks() {
		refusal = cmp.Or(refusal, fault.Explain(errIneligible, "the PUT has an empty body in signed chunks, which cannot stand for the buffer"))
	} else if x.hasOwnData() {
		x.serveOrdinary(fault.Explain(errIneligible, "the PUT has a body or a source to copy, beside its token"))
		return
	}
	if refusal == nil && token.Remote.Len == 0 {
		refusal = fault.Explain(errIneligible, "the token's buffer is empty")
	}
	body := new(reader)
	if refusal == nil {
		refusal = body.begin(x.request.Context(), x.server, &token, work.OpRead)
	}
	if refusal != nil {
		x.decline(refusal)
		x.sendError(http.StatusOK, "RDMANotSupported", "Nothing was stored. Send the data as the request's body.")
		return
	}
	defer body.Close()
	err := body.probe()
	if err == nil {
		err = x.store(body, token.Remote.Len)
	}
	if err != nil {
		x.report(err)
		x.sendError(http.StatusInternalServerError, "RDMATransferFailed", "The client's buffer could not be read. Send the data as the request's body.")
	}
}

// hasEmptyChunks reports whether the body is only the framing of aws-chunked, or may be.
func (x *exchange) hasEmptyChunks() bool {
	header := x.request.Header
	decoded := header.Get("X-Amz-Decoded-Content-Length")
	return decoded == "0" || decoded == "" && strings.HasPrefix(header.Get(payloadHashHeader), "STREAMING-")
}

// hasOwnData reports whether a PUT has a body or a source to copy. It peeks into a body of unknown length, which may be
// empty.
func (x *exchange) hasOwnData() bool {
	r := x.request
	if copies := r.Header.Get("X-Amz-Copy-Source") != ""; copies || r.ContentLength >= 0 || r.Body == nil {
		return copies || r.ContentLength > 0
	}
	buffered := bufio.NewReader(r.Body)
	_, err := buffered.Peek(1)
	x.request = r.WithContext(r.Context())
	x.request.Body = struct {
		io.Reader
		io.Closer
	}{buffered, r.Body}
	return err == nil
}

// store runs next with the client's buffer as the body. If it returns an error, it has sent no response.
func (x *exchange) store(body *reader, size uint64) error {
	r := x.ordinary()
	r.Body, r.ContentLength, r.TransferEncoding = body, int64(size), nil
	r.Header.Set("Content-Length", strconv.FormatUint(size, 10))
	if r.Header.Get(payloadHashHeader) == emptyPayloadHash { // it describes the body that the request came with
		r.Header.Set(payloadHashHeader, unsignedPayload)
	}
	held := x.newResponse(func(status int) io.Writer {
		if status < http.StatusMultipleChoices || body.failed() {
			return io.Discard
		}
		return nil
	})
	x.serve(held, r, body.failed)
	switch ended, err := body.outcome(); {
	case held.passed():
		return nil
	case err != nil:
		return err
	case !ended:
		return fault.Explain(errHandlerFault, "the handler reported success without reading the whole body")
	}
	x.server.meter.add(puts, 1)
	x.sendSuccess(held, http.StatusOK, size)
	return nil
}

package s3rdma

import (
	"io"
	"net/http"
	"strconv"

	"github.com/pureverbs/pureverbs/internal/fault"
)

func (x *exchange) get(token Token) {
	var (
		held   *response
		object *writer
		sized  bool // whether next has announced a length, to which the token is then cut
	)
	held = x.newResponse(func(status int) io.Writer {
		if status != http.StatusOK && status != http.StatusPartialContent {
			return nil
		}
		var err error
		sized, err = fit(&token, status, held.header)
		if err == nil {
			object, err = x.server.newWriter(x.request.Context(), token)
		}
		if err != nil {
			object = nil
			x.decline(err)
			return nil
		}
		return object
	})
	defer func() {
		if object != nil {
			_ = object.Close() // in case next panics
		}
	}()
	x.serve(held, x.ordinary(), func() bool { return object != nil && object.failed() })
	if object == nil {
		return
	}
	err := object.Close()
	switch {
	case err != nil:
		x.serveOrdinary(err)
	case sized && object.written() != token.Remote.Len:
		x.serveOrdinary(fault.Explain(errHandlerFault, "the handler wrote %d bytes of the %d that it announced", object.written(), token.Remote.Len))
	default:
		x.server.meter.add(gets, 1)
		x.sendSuccess(held, held.status, object.written())
	}
}

// fit cuts the token to the length of a response, if that is known, or says why the response needs a body.
func fit(token *Token, status int, header http.Header) (sized bool, err error) {
	length, parseErr := strconv.ParseUint(header.Get("Content-Length"), 10, 63)
	switch {
	case status == http.StatusPartialContent && header.Get("Content-Range") == "":
		return false, fault.Explain(errIneligible, "the response has several ranges")
	case header.Get("Trailer") != "":
		return false, fault.Explain(errIneligible, "the response has trailers")
	case parseErr != nil:
		return false, nil //nolint:nilerr // a response need not have a length
	case length > token.Remote.Len:
		return false, fault.ExceededAs(errTooLarge, "Len", length, token.Remote.Len, "the response has %d bytes, and the client's buffer %d", length, token.Remote.Len)
	}
	token.Remote.Len = length
	return true, nil
}

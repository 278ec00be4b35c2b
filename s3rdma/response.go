package s3rdma

import (
	"io"
	"maps"
	"net/http"
)

// A response is what next writes to. It is held back if its data goes by RDMA, since only the end of the transfer tells what to answer.
type response struct {
	client http.ResponseWriter
	header http.Header
	// divert is called once, with the status. It returns where the body goes, or nil to pass the response on.
	divert func(status int) io.Writer
	status int
	body   io.Writer
	held   bool
}

func (x *exchange) newResponse(divert func(status int) io.Writer) *response {
	return &response{client: x.client, header: x.client.Header().Clone(), divert: divert}
}

// serve runs next. A handler such as httputil.ReverseProxy panics with http.ErrAbortHandler when a body fails. After a
// failed transfer serve recovers from that, so that the client still gets a response.
func (x *exchange) serve(w *response, r *http.Request, transferFailed func() bool) {
	defer func() {
		if transferFailed() && (w.held || w.status == 0) {
			cause := recover()
			if cause != nil && cause != http.ErrAbortHandler {
				panic(cause)
			}
		}
	}()
	x.next.ServeHTTP(w, r)
	w.WriteHeader(http.StatusOK)
}

// passed reports whether the response has gone to the client.
func (w *response) passed() bool { return w.status != 0 && !w.held }

// publishHeader replaces the client's header with next's.
func (w *response) publishHeader() http.Header {
	header := w.client.Header()
	reply := header[ReplyHeader]
	clear(header)
	maps.Copy(header, w.header)
	delete(header, BytesHeader)
	delete(header, ReplyHeader)
	if reply != nil {
		header[ReplyHeader] = reply
	}
	return header
}

func (w *response) Header() http.Header { return w.header }

func (w *response) WriteHeader(status int) {
	if w.status != 0 || status < http.StatusOK {
		return
	}
	w.status = status
	w.body = w.divert(status)
	w.held = w.body != nil
	if !w.held {
		w.header, w.body = w.publishHeader(), w.client // trailers are set in the same map
		w.client.WriteHeader(status)
	}
}

func (w *response) Write(p []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	return w.body.Write(p)
}

func (w *response) ReadFrom(source io.Reader) (int64, error) {
	w.WriteHeader(http.StatusOK)
	return io.Copy(w.body, source)
}

func (w *response) Flush() {
	w.WriteHeader(http.StatusOK)
	if !w.held {
		_ = http.NewResponseController(w.client).Flush() // the next Write reports a failure
	}
}

// Unwrap lets an http.ResponseController set deadlines.
func (w *response) Unwrap() http.ResponseWriter { return w.client }

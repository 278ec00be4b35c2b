package s3rdma

import (
	"encoding/xml"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Handler gives an S3 server RDMA for GET and PUT, including ranges and the parts of a multipart upload. The handler
// next sees ordinary bodies and lengths, and no token. Requests without a token reach it untouched.
//
// Authenticate requests before they reach Handler: a token tells the server where to send packets, and the signature
// covers the request as it arrived.
//
// Handler declines a token if the server cannot use RDMA or is closed, Config.Allow refuses, the token is one of AMD's
// hipObject, no route leads to the client, or the request has waited Config.Timeout for its turn. It also declines a
// PUT whose body is empty signed chunks, and a GET whose response is larger than the buffer or has several ranges or
// trailers. A declined GET gets the object as its body. A declined PUT stores nothing and does not reach next.
//
// If a GET fails half way, next serves it a second time, as a body. Before a PUT reaches next, Handler reads the
// buffer's first and last byte to check the token. If the client fails later, the body returns an error, and as with
// any upload next must then store nothing.
func (s *Server) Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if len(r.Header[TokenHeader]) == 0 || r.Method != http.MethodGet && r.Method != http.MethodPut {
			next.ServeHTTP(w, r)
			return
		}
		x := &exchange{server: s, next: next, client: w, request: r}
		token, err := x.admit()
		switch {
		case errors.Is(err, uverbs.ErrInvalid):
			x.report(err)
			x.sendError(http.StatusBadRequest, "InvalidRDMAToken", err.Error())
		case r.Method == http.MethodPut:
			x.put(token, err)
		case err != nil:
			x.serveOrdinary(err)
		default:
			x.get(token)
		}
	})
}

// An exchange is one request with a token.
type exchange struct {
	server  *Server
	next    http.Handler
	client  http.ResponseWriter
	request *http.Request
}

func (x *exchange) admit() (Token, error) {
	s, values := x.server, x.request.Header[TokenHeader]
	if s.adapter.fallback != nil {
		return Token{}, s.adapter.fallback
	}
	if len(values) > 1 {
		return Token{}, fault.Invalid("the request has %d RDMA tokens", len(values))
	}
	token, err := ParseToken(values[0])
	if err == nil && s.config.Allow != nil && !s.config.Allow(x.request, token) {
		err = fault.Explain(errNotAllowed, "Config.Allow refuses the client at %v", address{token.GID, token.LID})
	}
	return token, err
}

func (x *exchange) report(err error) {
	x.server.meter.addFallback(err)
	if onError := x.server.config.OnError; onError != nil {
		onError(x.request, err)
	}
}

// ordinary returns the request as next should see it. It has no token, so that a server behind a proxy cannot act on
// the token again.
func (x *exchange) ordinary() *http.Request {
	r := x.request.Clone(x.request.Context())
	delete(r.Header, TokenHeader)
	return r
}

// decline marks the response as one whose data did not go by RDMA.
func (x *exchange) decline(reason error) {
	x.report(reason)
	x.client.Header().Set(ReplyHeader, declined)
}

func (x *exchange) serveOrdinary(reason error) {
	x.decline(reason)
	x.next.ServeHTTP(x.client, x.ordinary())
}

func (x *exchange) sendError(status int, code, message string) {
	var body strings.Builder
	body.WriteString(xml.Header + "<Error><Code>" + code + "</Code><Message>")
	_ = xml.EscapeText(&body, []byte(message)) // a Builder never fails
	body.WriteString("</Message></Error>")
	header := x.client.Header()
	header.Set("Content-Type", "application/xml")
	header.Set("Content-Length", strconv.Itoa(body.Len()))
	x.client.WriteHeader(status)
	_, _ = io.WriteString(x.client, body.String()) // a client that has left needs no answer
}

// sendSuccess sends the held response, with no body.
func (x *exchange) sendSuccess(held *response, status int, transferred uint64) {
	header := held.publishHeader()
	header.Del("Transfer-Encoding")
	header.Add("Vary", TokenHeader) // or a cache might give the empty body to an ordinary client
	header.Set("Content-Length", "0")
	header.Set(ReplyHeader, strconv.Itoa(status))
	header.Set(BytesHeader, strconv.FormatUint(transferred, 10))
	x.client.WriteHeader(status)
}

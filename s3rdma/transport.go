package s3rdma

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A context has one key for each direction, because an SDK may make a GET in the course of an upload.
type (
	sourceKey      struct{}
	destinationKey struct{}
)

// WithSource returns a context whose PUTs a Transport has the server read from b. A PUT whose
// ContentLength is the length of b must have the bytes of b as its body, which is read only if RDMA fails.
func WithSource(ctx context.Context, b *Buffer) context.Context {
	return context.WithValue(ctx, sourceKey{}, b)
}

// WithDestination returns a context whose GETs of an object a Transport has the server write to the start of b.
//
// The response's Body reads from there, or from the network if RDMA was not used, as for an object that is larger than b.
// Reading it into b.Bytes() has nothing to move after RDMA. Until that Body is closed, other GETs with b use HTTP.
func WithDestination(ctx context.Context, b *Buffer) context.Context {
	return context.WithValue(ctx, destinationKey{}, b)
}

// A Transport is an http.RoundTripper that offers a token with each GET and PUT whose context has a buffer for it; see WithDestination and WithSource.
// Unless ReplyHeader confirms the transfer, the data goes as an ordinary body, in a second request if need be.
// When RoundTrip returns, the server no longer uses the buffer for that request.
type Transport struct {
	_ struct{}

	// Base sends the requests; by default http.DefaultTransport. If they are signed, Base must do that, so that the signature covers the token.
	Base http.RoundTripper
}

// RoundTrip implements http.RoundTripper.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	base := cmp.Or(t.Base, http.DefaultTransport)
	var buffer *Buffer
	switch r.Method {
	case http.MethodGet, "":
		buffer, _ = r.Context().Value(destinationKey{}).(*Buffer)
	case http.MethodPut:
		buffer, _ = r.Context().Value(sourceKey{}).(*Buffer)
	}
	if buffer == nil || len(r.Header[TokenHeader]) > 0 || !isForObjectData(r.URL.Query()) {
		return base.RoundTrip(r)
	}
	o := offer{base: base, request: r, buffer: buffer, token: buffer.Token()}
	switch size := int64(o.token.Remote.Len); {
	case size == 0:
	case r.Method != http.MethodPut && (r.Body == nil || r.Body == http.NoBody):
		return o.get()
	case r.Method == http.MethodPut && r.ContentLength == size && mayReplaceBody(r.Header):
		return o.put()
	}
	return base.RoundTrip(r)
}

// isForObjectData tells such a request from one for a listing, a location, tags or the like.
func isForObjectData(query url.Values) bool {
	for name := range query {
		name = strings.ToLower(name)
		if !slices.Contains([]string{"versionid", "partnumber", "uploadid", "x-id"}, name) && !strings.HasPrefix(name, "response-") && !strings.HasPrefix(name, "x-amz-") {
			return false
		}
	}
	return true
}

// mayReplaceBody leaves out a body in signed chunks, which is not the data itself, and a conditional
// PUT, whose second try would be refused after a server that ignores tokens had stored an empty object.
func mayReplaceBody(header http.Header) bool {
	return !strings.HasPrefix(header.Get(payloadHashHeader), "STREAMING-") && header.Get("If-Match") == "" && header.Get("If-None-Match") == ""
}

// An offer is an ordinary request, and the token that can replace its data.
type offer struct {
	base    http.RoundTripper
	request *http.Request
	buffer  *Buffer
	token   Token
}

// send sends the request with the token and without a body. If nothing says that the server is done with the buffer, it revokes the key.
func (o *offer) send() (*http.Response, error) {
	r := o.request.Clone(o.request.Context())
	r.Body, r.GetBody, r.ContentLength, r.TransferEncoding = nil, nil, 0, nil
	if r.Header == nil {
		r.Header = http.Header{}
	}
	r.Header.Set(TokenHeader, o.token.String())
	for _, name := range []string{"Content-Length", "Expect"} { // checksums stay, and cover the buffer
		r.Header.Del(name)
	}
	if r.Method == http.MethodPut && r.Header.Get(payloadHashHeader) != "" {
		r.Header.Set(payloadHashHeader, unsignedPayload)
	}
	response, err := o.base.RoundTrip(r)
	switch {
	case err != nil:
		return nil, errors.Join(err, o.buffer.region.revoke(o.token.Remote.Key))
	case response.StatusCode > http.StatusNotImplemented: // a gateway may have given up on a server that goes on
		if err := o.buffer.region.revoke(o.token.Remote.Key); err != nil {
			discard(response)
			return nil, err
		}
	}
	response.Request = o.request
	return response, nil
}

func (o *offer) get() (*http.Response, error) {
	if o.request.Header.Get("Accept-Encoding") == "" { // or net/http would ask for gzip, and not unpack what comes by RDMA
		o.request = o.request.Clone(o.request.Context())
		if o.request.Header == nil {
			o.request.Header = http.Header{}
		}
		o.request.Header.Set("Accept-Encoding", "identity")
	}
	if !o.buffer.receiving.CompareAndSwap(false, true) {
		return o.base.RoundTrip(o.request)
	}
	response, err := o.send()
	if err == nil && confirmed(response) {
		if size, ok := o.transferred(response); ok {
			discard(response)
			response.Body = &received{bytes.NewReader(o.buffer.Bytes()[:size]), sync.OnceFunc(func() { o.buffer.receiving.Store(false) })}
			response.ContentLength = int64(size)
			response.Header.Set("Content-Length", strconv.FormatUint(size, 10))
			return response, nil
		}
	}
	o.buffer.receiving.Store(false)
	if err != nil || answersWithoutRDMA(response) {
		return response, err
	}
	discard(response)
	return o.base.RoundTrip(o.request)
}

// transferred returns the count of a confirmed GET, and whether that fits the buffer and the range.
func (o *offer) transferred(response *http.Response) (uint64, bool) {
	size, err := strconv.ParseUint(response.Header.Get(BytesHeader), 10, 64)
	if err != nil || size > o.token.Remote.Len || response.ContentLength > 0 {
		return 0, false
	}
	if response.StatusCode == http.StatusPartialContent {
		var first, last uint64
		_, err := fmt.Sscanf(response.Header.Get("Content-Range"), "bytes %d-%d/", &first, &last)
		return size, err == nil && last-first+1 == size
	}
	return size, true
}

// answersWithoutRDMA reports whether a response to a GET is what one without the token would have had.
func answersWithoutRDMA(response *http.Response) bool {
	reply, status := response.Header.Get(ReplyHeader), response.StatusCode
	return (reply == "" || reply == declined) && status != http.StatusBadRequest && status != http.StatusForbidden && status < http.StatusInternalServerError
}

func (o *offer) put() (*http.Response, error) {
	response, err := o.send()
	if err == nil {
		count := response.Header.Get(BytesHeader) // the protocol's draft leaves it out
		if !confirmed(response) || count != "" && count != strconv.FormatUint(o.token.Remote.Len, 10) {
			discard(response)
			return o.base.RoundTrip(o.request)
		}
	}
	if o.request.Body != nil {
		_ = o.request.Body.Close() // a RoundTripper must, and has no use for the result
	}
	return response, err
}

// confirmed reports whether the server says that the data went by RDMA. The status alone
// does not: a server that ignores a PUT's token stores an empty object, and answers 200.
func confirmed(response *http.Response) bool {
	switch response.Header.Get(ReplyHeader) {
	case "200", "204", "206":
		return response.StatusCode >= http.StatusOK && response.StatusCode < http.StatusMultipleChoices
	}
	return false
}

// discard reads a short body to its end, which lets the connection be used again.
func discard(response *http.Response) {
	const short = 4096
	_, _ = io.CopyN(io.Discard, response.Body, short)
	_ = response.Body.Close()
}

// received is the body of a GET that went by RDMA.
type received struct {
	*bytes.Reader
	release func()
}

func (r *received) Close() error {
	r.release()
	return nil
}

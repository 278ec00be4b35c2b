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

	"github.com/pureverbs/pureverbs/uverbs"
)

// A context holds a buffer for each direction, because an SDK may make a GET in the course of an upload.
type (
	sourceKey      struct{}
	destinationKey struct{}
)

// WithSource returns a context that makes a Transport offer b as the data of a PUT, so that the server reads it by
// RDMA.
//
// The request must still have the bytes of b as its body, and their number as its ContentLength. The Transport reads
// that body only if RDMA fails. A PUT of another length, with a condition such as If-Match, or in signed chunks is sent
// unchanged. For a multipart upload, give each part a Buffer.Slice.
func WithSource(ctx context.Context, b *Buffer) context.Context {
	return context.WithValue(ctx, sourceKey{}, b)
}

// WithDestination returns a context that makes a Transport offer b as the destination of an object's GET, so that the
// server writes the object to the start of b by RDMA. Other GETs, such as that of a listing, are sent unchanged.
//
// The response's Body reads from b, or from the network if RDMA was not used, as for an object that is larger than b.
// If ContentLength fits, read the Body into b.Bytes(), which copies nothing after RDMA. Until that Body is closed,
// other GETs with b use HTTP alone.
func WithDestination(ctx context.Context, b *Buffer) context.Context {
	return context.WithValue(ctx, destinationKey{}, b)
}

// A Transport is an http.RoundTripper that offers a token with each request whose context comes from WithDestination or
// WithSource. Unless the server confirms the transfer in ReplyHeader, the data goes as an ordinary body, in a second
// request if need be. When RoundTrip returns, the server no longer uses the buffer for that request.
//
// A PUT with a token keeps its checksum headers, but X-Amz-Content-Sha256 becomes UNSIGNED-PAYLOAD. A server that
// ignores tokens stores an empty object, which the second request replaces. Readers can see the empty object in
// between, and it stays if the second request fails.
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
	case buffer.from == buffer.to: // there is no data to move
		return base.RoundTrip(r)
	case size == 0:
		return o.fallBack(cmp.Or(buffer.region.client.Fallback(), uverbs.ErrClosed))
	case r.Method != http.MethodPut && (r.Body == nil || r.Body == http.NoBody):
		return o.get()
	case r.Method == http.MethodPut && r.ContentLength == size && mayReplaceBody(r.Header):
		return o.put()
	}
	return o.fallBack(errIneligible)
}

// isForObjectData reports whether a query asks for an object's data, and not for a listing, a location, tags or the
// like.
func isForObjectData(query url.Values) bool {
	for name := range query {
		name = strings.ToLower(name)
		if !slices.Contains([]string{"versionid", "partnumber", "uploadid", "x-id"}, name) && !strings.HasPrefix(name, "response-") && !strings.HasPrefix(name, "x-amz-") {
			return false
		}
	}
	return true
}

// mayReplaceBody reports whether a token may stand for a PUT's body. A body in signed chunks is more than the data. A
// conditional PUT would be refused on its second try, after a server that ignores tokens had stored an empty object.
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

func (o *offer) meter() *meter { return &o.buffer.region.client.meter }

// fallBack sends the request as it is, without the token.
func (o *offer) fallBack(reason error) (*http.Response, error) {
	o.meter().addFallback(reason)
	return o.base.RoundTrip(o.request)
}

// whyNotRDMA classifies a response that does not confirm the transfer that was offered.
func whyNotRDMA(response *http.Response) error {
	switch reply := response.Header.Get(ReplyHeader); {
	case reply == declined:
		return errDeclined
	case response.StatusCode >= http.StatusMultipleChoices:
		return errErrorStatus
	case reply == "":
		return errIgnored
	}
	return errBadReply
}

// send sends the request with the token and without a body. Unless the server itself answers, it may still be using the
// buffer, so send then revokes the key.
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
		o.meter().addError(err)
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
	busy := o.buffer.receiving.Swap(true)
	if busy {
		return o.fallBack(errBufferBusy)
	}
	response, err := o.send()
	if err == nil && confirmed(response) {
		if size, ok := o.transferred(response); ok {
			discard(response)
			response.Body = &received{bytes.NewReader(o.buffer.Bytes()[:size]), sync.OnceFunc(func() { o.buffer.receiving.Store(false) })}
			o.meter().add(gets, 1)
			o.meter().addMoved(bytesReceived, 0, size)
			response.ContentLength = int64(size)
			response.Header.Set("Content-Length", strconv.FormatUint(size, 10))
			return response, nil
		}
	}
	o.buffer.receiving.Store(false)
	switch {
	case err != nil:
		return nil, err
	case !answersWithoutRDMA(response):
		discard(response)
		return o.fallBack(whyNotRDMA(response))
	case response.StatusCode < http.StatusMultipleChoices: // other responses have no object in their body
		o.meter().addFallback(whyNotRDMA(response))
	}
	return response, nil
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
			return o.fallBack(whyNotRDMA(response))
		}
		o.meter().add(puts, 1)
		o.meter().addMoved(bytesSent, 0, o.token.Remote.Len)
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

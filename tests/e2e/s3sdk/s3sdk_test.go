package s3sdk

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/signer"
	"github.com/rclone/gofakes3"
	"github.com/rclone/gofakes3/s3mem"
	"github.com/rclone/gofakes3/signature"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const accessKey, secret, region, bucket = "access", "a secret for this test", "us-east-1", "bucket"

// signing is the Base of a Transport. The SDK above it is anonymous.
type signing struct {
	base   http.RoundTripper
	secret string
	// replies has the reply header of each request with a token.
	replies []string
}

func (s *signing) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("X-Amz-Content-Sha256", "UNSIGNED-PAYLOAD")
	r = signer.SignV4(*r, accessKey, s.secret, "", region)
	response, err := s.base.RoundTrip(r)
	if err == nil && strings.Contains(r.Header.Get("Authorization"), "x-amz-rdma-token") {
		s.replies = append(s.replies, response.Header.Get(s3rdma.ReplyHeader))
	}
	return response, err
}

func authenticate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if signature.V4SignVerifyWithSecret(r, secret) != signature.ErrNone {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

type rig struct {
	t      *testing.T
	ctx    context.Context
	server *s3rdma.Server
	client *s3rdma.Client
	signer *signing
	sdk    *minio.Core
}

func newRig(t *testing.T, middle func(http.Handler) http.Handler) *rig {
	r, nodes := &rig{t: t, ctx: testbed.Context(t)}, testbed.Offering(t, uverbs.DCI, 2)
	var err error
	r.server, err = s3rdma.NewServer(s3rdma.Config{Device: nodes[0].Device})
	expect.OK(t, err)
	r.client, err = s3rdma.NewClient(s3rdma.Config{Device: nodes[1].Device})
	expect.OK(t, err)
	server, existing := r.server, middle(gofakes3.New(s3mem.New()).Server())
	handler := authenticate(server.Handler(existing))
	web := httptest.NewServer(handler)
	t.Cleanup(func() {
		web.Close()
		expect.OK(t, errors.Join(r.server.Close(), r.client.Close()))
	})
	r.signer = &signing{base: web.Client().Transport, secret: secret}
	r.sdk, err = minio.NewCore(web.Listener.Addr().String(), &minio.Options{
		Creds: credentials.NewStaticV4("", "", ""), Transport: &s3rdma.Transport{Base: r.signer}, Region: region, MaxRetries: 1,
	})
	expect.OK(t, err)
	expect.OK(t, r.sdk.MakeBucket(r.ctx, bucket, minio.MakeBucketOptions{}))
	return r
}

func directly(next http.Handler) http.Handler { return next }

func (r *rig) register(memory []byte) *s3rdma.Buffer {
	buffer, err := r.client.Register(memory)
	expect.OK(r.t, err)
	return buffer
}

func (r *rig) put(from *s3rdma.Buffer) error {
	data := from.Bytes()
	_, err := r.sdk.Client.PutObject(s3rdma.WithSource(r.ctx, from), bucket, "key", bytes.NewReader(data), int64(len(data)), minio.PutObjectOptions{})
	return err
}

// wantObject gets the object into a buffer of so many bytes.
func (r *rig) wantObject(room int, options minio.GetObjectOptions, want []byte) {
	r.t.Helper()
	body, info, _, err := r.sdk.GetObject(s3rdma.WithDestination(r.ctx, r.register(make([]byte, room))), bucket, "key", options)
	expect.OK(r.t, err)
	got, err := io.ReadAll(body)
	expect.OK(r.t, errors.Join(err, body.Close()))
	if !bytes.Equal(got, want) || info.Size != int64(len(want)) || info.ETag == "" {
		r.t.Errorf("got %d bytes that are not the %d wanted, and %+v", len(got), len(want), info)
	}
}

func (r *rig) wantReplies(want ...string) {
	r.t.Helper()
	if !slices.Equal(r.signer.replies, want) {
		r.t.Errorf("the replies to signed tokens are %q, want %q", r.signer.replies, want)
	}
}

func TestPutGetAndRange(t *testing.T) {
	r, data := newRig(t, directly), testbed.Pattern(1<<20+1, 1)
	expect.OK(t, r.put(r.register(data)))
	r.wantObject(len(data), minio.GetObjectOptions{}, data)
	var ranged minio.GetObjectOptions
	expect.OK(t, ranged.SetRange(1000, 1999))
	r.wantObject(1000, ranged, data[1000:2000])
	r.wantObject(1000, minio.GetObjectOptions{}, data)
	r.wantReplies("200", "200", "206", "501")
}

func TestMultipartUpload(t *testing.T) {
	const partSize = 5 << 20
	r, data := newRig(t, directly), testbed.Pattern(partSize+100, 1)
	whole := r.register(data)
	upload, err := r.sdk.NewMultipartUpload(r.ctx, bucket, "key", minio.PutObjectOptions{})
	expect.OK(t, err)
	var parts []minio.CompletePart
	for i, from := range []*s3rdma.Buffer{whole.Slice(0, partSize), whole.Slice(partSize, len(data))} {
		part, err := r.sdk.PutObjectPart(s3rdma.WithSource(r.ctx, from), bucket, "key", upload, i+1,
			bytes.NewReader(from.Bytes()), int64(len(from.Bytes())), minio.PutObjectPartOptions{})
		expect.OK(t, err)
		parts = append(parts, minio.CompletePart{PartNumber: i + 1, ETag: part.ETag})
	}
	_, err = r.sdk.CompleteMultipartUpload(r.ctx, bucket, "key", upload, parts, minio.PutObjectOptions{})
	expect.OK(t, err)
	r.wantObject(len(data), minio.GetObjectOptions{}, data)
	r.wantReplies("200", "200", "200")
}

func TestDeclinedRequestsAreSignedAgain(t *testing.T) {
	r, data := newRig(t, directly), testbed.Pattern(1000, 1)
	expect.OK(t, r.server.Close())
	expect.OK(t, r.put(r.register(data)))
	r.wantObject(len(data), minio.GetObjectOptions{}, data)
	r.wantReplies("501", "501")
}

func TestBadSignatureMovesNothing(t *testing.T) {
	r := newRig(t, directly)
	expect.OK(t, r.put(r.register([]byte("data"))))
	r.signer.secret = "another"
	into := r.register([]byte("mine"))
	_, _, _, err := r.sdk.GetObject(s3rdma.WithDestination(r.ctx, into), bucket, "key", minio.GetObjectOptions{})
	if minio.ToErrorResponse(err).StatusCode != http.StatusForbidden || string(into.Bytes()) != "mine" {
		t.Errorf("got %v, and the buffer holds %q", err, into.Bytes())
	}
}

// The buffer is revoked once the S3 server has the request, and the second try, with a body, is kept from it.
func TestFailedReadStoresNothing(t *testing.T) {
	revoked := make(chan *s3rdma.Buffer, 1)
	r := newRig(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if request.ContentLength > 1<<20 {
				select {
				case buffer := <-revoked:
					_ = buffer.Close() // if that fails, so does the test
				default:
					w.WriteHeader(http.StatusConflict)
					return
				}
			}
			next.ServeHTTP(w, request)
		})
	})
	from := r.register(make([]byte, 2<<20))
	revoked <- from
	if r.put(from) == nil {
		t.Error("the PUT succeeded")
	}
	if _, err := r.sdk.StatObject(r.ctx, bucket, "key", minio.StatObjectOptions{}); minio.ToErrorResponse(err).StatusCode != http.StatusNotFound {
		t.Errorf("looking for the object gives %v", err)
	}
}

// Package s3rdma moves the data of S3 requests by RDMA, in the protocol of NVIDIA's cuObject.
//
// HTTP still carries each request. Its header x-amz-rdma-token names a buffer of the client, which
// the server writes for a GET and reads for a PUT, over the DC transport of a ConnectX. Whenever that
// is not possible, the data travels as an ordinary body.
//
// A server wraps its handler with [Server.Handler]. A client registers memory with [Client.Register],
// and sends its requests through a [Transport]. Both can be tested on package rdmatest's NewDCDevice.
//
// The package has not met NVIDIA's own client or server, nor a real adapter.
package s3rdma

// The headers of the protocol.
const (
	// TokenHeader holds a request's Token.
	TokenHeader = "X-Amz-Rdma-Token" //nolint:gosec // it is a name, not a credential
	// ReplyHeader repeats a response's status if the data went by RDMA. Otherwise it is 501, or absent.
	ReplyHeader = "X-Amz-Rdma-Reply"
	// BytesHeader holds the number of bytes that went by RDMA, in decimal.
	BytesHeader = "X-Amz-Rdma-Bytes-Transferred"
)

const (
	declined = "501"

	payloadHashHeader = "X-Amz-Content-Sha256"
	unsignedPayload   = "UNSIGNED-PAYLOAD"
	emptyPayloadHash  = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
)

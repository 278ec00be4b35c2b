// Package s3rdma moves the data of S3 requests by RDMA, in the protocol of NVIDIA's cuObject.
//
// Choose it to add RDMA to an S3 server or client that is written in Go. Between two programs that
// need not speak S3, package transfer uses several devices at once, and runs on more kinds of them.
//
// HTTP still carries each request. Its header x-amz-rdma-token holds a [Token], which names a buffer
// of the client. The server writes into that buffer for a GET, and reads it for a PUT. Whenever that is
// not possible, the data travels as an ordinary HTTP body, which this package calls a fallback.
//
// Both hosts need an NVIDIA ConnectX card, because the protocol uses its dynamically connected (DC)
// transport. With DC, a queue pair of the server (an initiator) can reach a queue pair of any client
// (a target) without setting up a connection first.
//
// A server wraps its handler with [Server.Handler]. A client registers memory with [Client.Register],
// and sends its requests through a [Transport]. To test either without a card, set [Config.Device] to a
// device from rdmatest.Fabric.NewDCDevice.
//
// The package has not been tested against NVIDIA's own client or server, nor on a real card.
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

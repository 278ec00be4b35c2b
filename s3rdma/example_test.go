package s3rdma_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"

	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/s3rdma"
)

func Example() {
	var fabric rdmatest.Fabric // on real hosts, leave Device out
	defer fabric.Close()

	server, err := s3rdma.NewServer(s3rdma.Config{Device: fabric.NewDCDevice(netip.MustParseAddr("10.0.0.1"))})
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()
	web := httptest.NewServer(server.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "an object")
	})))
	defer web.Close()

	client, err := s3rdma.NewClient(s3rdma.Config{Device: fabric.NewDCDevice(netip.MustParseAddr("10.0.0.2"))})
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	buffer, err := client.Register(make([]byte, 1<<20))
	if err != nil {
		log.Panic(err)
	}
	request, err := http.NewRequestWithContext(s3rdma.WithDestination(context.Background(), buffer), http.MethodGet, web.URL+"/bucket/key", nil)
	if err != nil {
		log.Panic(err)
	}
	response, err := (&http.Client{Transport: &s3rdma.Transport{}}).Do(request)
	if err != nil {
		log.Panic(err)
	}
	defer response.Body.Close()
	if response.ContentLength < 0 || response.ContentLength > int64(len(buffer.Bytes())) {
		log.Panic("the object may not fit the buffer; read the body as any other")
	}
	n, err := io.ReadFull(response.Body, buffer.Bytes()[:response.ContentLength])
	fmt.Printf("%s, reply %s, error %v\n", buffer.Bytes()[:n], response.Header.Get(s3rdma.ReplyHeader), err)
	// Output: an object, reply 200, error <nil>
}

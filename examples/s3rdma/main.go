// Command s3rdma is a minimal S3 server and its client. Objects go by RDMA
// between ConnectX adapters, and otherwise as HTTP bodies.
//
//	s3rdma serve 10.0.0.1:9000 DIR
//	s3rdma put http://10.0.0.1:9000/BUCKET/KEY FILE
//	s3rdma get http://10.0.0.1:9000/BUCKET/KEY FILE
//
// The server keeps each object in DIR/BUCKET/KEY. It has NO AUTHENTICATION: whoever reaches
// it can read and replace those files, and have it send RDMA packets to any address.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/s3rdma"
)

func main() {
	log.SetFlags(0)
	commands := map[string]func(context.Context, s3rdma.Config, string, string) error{"serve": serve, "get": get, "put": put}
	if len(os.Args) != 4 || commands[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, "usage: s3rdma serve ADDR DIR | s3rdma put URL FILE | s3rdma get URL FILE\nThe server has no authentication.")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := commands[os.Args[1]](ctx, s3rdma.Config{}, os.Args[2], os.Args[3])
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, config s3rdma.Config, addr, dir string) error {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	config.OnError = func(r *http.Request, err error) { log.Printf("%s %q without RDMA: %v", r.Method, r.URL.Path, err) }
	rdma, err := s3rdma.NewServer(config)
	if err != nil {
		return err
	}
	defer rdma.Close()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil {
		return err
	}
	if why := rdma.Fallback(); why != nil {
		log.Print("HTTP only: ", why)
	}
	log.Printf("there is no authentication: whoever can connect can read and replace the files under %s", dir)
	log.Print("listening on ", listener.Addr())

	server := &http.Server{Handler: rdma.Handler(files{root}), ReadHeaderTimeout: time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	return server.Shutdown(grace)
}

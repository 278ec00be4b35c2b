package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"net/http"
	"os"
	"path/filepath"

	"github.com/pureverbs/pureverbs/s3rdma"
)

// rangeSize is how much of an object one GET fetches. It fits the usual limit on locked memory.
const rangeSize = 4 << 20

// A redirect would turn a PUT into a GET, whose success means nothing.
var web = http.Client{Transport: &s3rdma.Transport{}, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

// withBuffer calls use with a context whose requests offer memory to the server, if that is possible.
func withBuffer(ctx context.Context, config s3rdma.Config, memory []byte, as func(context.Context, *s3rdma.Buffer) context.Context, use func(context.Context) error) error {
	client, err := s3rdma.NewClient(config)
	if err != nil {
		return err
	}
	defer client.Close()
	buffer, err := client.Register(memory)
	if why := errors.Join(client.Fallback(), err); why != nil {
		log.Print("HTTP only: ", why)
		return use(ctx)
	}
	return use(as(ctx, buffer))
}

// do returns a response with one of the successful statuses.
func do(request *http.Request) (*http.Response, error) {
	response, err := web.Do(request)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		return nil, errors.Join(fmt.Errorf("%s %s: status %d %s", request.Method, request.URL, response.StatusCode, http.StatusText(response.StatusCode)), response.Body.Close())
	}
	return response, err
}

func wentByRDMA(response *http.Response) bool {
	return response.Header.Get(s3rdma.ReplyHeader) == fmt.Sprint(response.StatusCode)
}

// put holds the whole file in memory, since one token names all of an object.
func put(ctx context.Context, config s3rdma.Config, url, path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if info.Size() > math.MaxUint32 {
		return fmt.Errorf("%s has 4 GiB or more, which takes a multipart upload", path)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return withBuffer(ctx, config, data, s3rdma.WithSource, func(ctx context.Context) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodPut, url, bytes.NewReader(data))
		if err != nil {
			return err
		}
		response, err := do(request)
		if err != nil {
			return err
		}
		byRDMA := 0
		if wentByRDMA(response) {
			byRDMA = len(data)
		}
		log.Printf("put %d bytes, %d of them by RDMA", len(data), byRDMA)
		return response.Body.Close()
	})
}

func get(ctx context.Context, config s3rdma.Config, url, path string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodHead, url, nil)
	if err != nil {
		return err
	}
	head, err := do(request)
	if err != nil {
		return err
	}
	defer head.Body.Close()
	if head.ContentLength < 0 {
		return fmt.Errorf("the server does not tell the size of %s", url)
	}
	dir, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	d := download{url: url, tag: head.Header.Get("Etag"), size: head.ContentLength, memory: make([]byte, min(head.ContentLength, rangeSize))}
	err = withBuffer(ctx, config, d.memory, s3rdma.WithDestination, func(ctx context.Context) error {
		return replace(dir, filepath.Base(path), func(file *os.File) (err error) {
			for err == nil && d.done < d.size {
				err = d.next(ctx, file)
			}
			return err
		})
	})
	if err == nil {
		log.Printf("got %d bytes, %d of them by RDMA", d.size, d.byRDMA)
	}
	return err
}

// A download fetches an object of any size through one buffer.
type download struct {
	url, tag           string
	memory             []byte
	size, done, byRDMA int64
}

func (d *download) next(ctx context.Context, to io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, d.url, nil)
	if err != nil {
		return err
	}
	want := min(d.size-d.done, int64(len(d.memory)))
	if want < d.size {
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", d.done, d.done+want-1))
	}
	if d.tag != "" {
		request.Header.Set("If-Match", d.tag) // so that all ranges are of one version
	}
	response, err := do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	n, err := io.Copy(to, response.Body)
	if err == nil && n != want {
		err = fmt.Errorf("the server sent %d bytes for a range of %d", n, want)
	}
	d.done += n
	if wentByRDMA(response) {
		d.byRDMA += n
	}
	return err
}

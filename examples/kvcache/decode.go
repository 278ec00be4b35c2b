package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"

	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

// decode asks for the caches of a few prompts at once, and checks each as it arrives.
func decode(ctx context.Context, config transfer.Config, address string, out io.Writer) error {
	engine, err := transfer.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()
	cache, err := engine.Alloc(cacheName, cacheSize, transfer.AnyNode, uverbs.RemoteWrite)
	if err != nil {
		return err
	}
	prefiller, err := engine.Dial(ctx, address)
	if err != nil {
		return err
	}
	// Notifications come from any peer, so a wait for one does not end by itself when this peer goes.
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		<-prefiller.Done()
		cancel(prefiller.Err())
	}()

	free, pending := rand.Perm(poolPages), map[string]request{}
	for prompt, length := range []int{5, 30, 1, 17} {
		r := request{Prompt: prompt, Pages: free[:length]}
		free = free[length:]
		data, err := json.Marshal(r)
		if err == nil {
			err = notify(ctx, prefiller, data)
		}
		if err != nil {
			return err
		}
		pending[string(data)] = r
	}
	for len(pending) > 0 {
		done, err := engine.Notification(ctx)
		if err != nil {
			return context.Cause(ctx)
		}
		r, asked := pending[string(done.Data)]
		if !asked || !holds(cache.Bytes(), r) {
			return fmt.Errorf("the cache for %.100q is wrong, or was not asked for", done.Data)
		}
		delete(pending, string(done.Data))
		fmt.Fprintf(out, "prompt %d: %d pages in each of %d layers have arrived\n", r.Prompt, len(r.Pages), layers)
	}
	return nil
}

func holds(cache []byte, r request) bool {
	want := make([]byte, pageSize)
	for layer := range layers {
		for n, number := range r.Pages {
			compute(want, r.Prompt, layer, n)
			if !bytes.Equal(page(cache, layer, number), want) {
				return false
			}
		}
	}
	return true
}

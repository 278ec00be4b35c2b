package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"time"

	"github.com/pureverbs/pureverbs/transfer"
)

// prefill answers the requests of any number of decoders, one at a time, until ctx ends.
func prefill(ctx context.Context, config transfer.Config, listener net.Listener) error {
	engine, err := transfer.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()
	cache, err := engine.Alloc("", cacheSize, transfer.AnyNode, 0)
	if err != nil {
		return err
	}
	go engine.Serve(listener) //nolint:errcheck // it ends with the engine
	for {
		asked, err := engine.Notification(ctx)
		if err != nil {
			return nil // only ctx can end the wait
		}
		if err := answer(ctx, cache, asked); err != nil {
			log.Printf("dropping the decoder %v: %v", asked.From, err)
			asked.From.Close() // which also stops its batches, so that their pages can be reused
		}
	}
}

func answer(ctx context.Context, cache *transfer.Segment, asked transfer.Notification) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second) // so that one decoder cannot stop the others for good
	defer cancel()
	var r request
	if err := json.Unmarshal(asked.Data, &r); err != nil || len(r.Pages) > poolPages {
		return fmt.Errorf("its request is malformed, or for more than %d pages", poolPages)
	}
	decoder := asked.From
	remote, err := decoder.Open(ctx, cacheName)
	if err != nil {
		return err
	}
	own := rand.Perm(poolPages)[:len(r.Pages)] // as scattered as those of a pool in use
	var batches []*transfer.Batch
	for layer := range layers {
		for n, number := range own {
			compute(page(cache.Bytes(), layer, number), r.Prompt, layer, n)
		}
		from, to := layer*layerSize, (layer+1)*layerSize
		batch := decoder.NewBatch()
		batch.WritePages(remote.Slice(from, to), r.Pages, cache.Slice(from, to), own, pageSize)
		if err := batch.Submit(); err != nil {
			return err
		}
		batches = append(batches, batch)
	}
	// A notification covers only its own batch, so this one waits for all the layers.
	for _, batch := range batches {
		err = errors.Join(err, batch.Wait(ctx))
	}
	if err != nil {
		return err
	}
	return notify(ctx, decoder, asked.Data)
}

func notify(ctx context.Context, peer *transfer.Peer, data []byte) error {
	batch := peer.NewBatch()
	batch.Notify(data)
	if err := batch.Submit(); err != nil {
		return err
	}
	return batch.Wait(ctx)
}

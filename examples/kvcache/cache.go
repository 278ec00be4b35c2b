package main

import (
	"encoding/binary"
	"math/rand/v2"
)

// A cache has the pool of the first layer, then that of the second, and so on.
const (
	layers    = 4
	poolPages = 64
	pageSize  = 8 << 10
	layerSize = poolPages * pageSize
	cacheSize = layers * layerSize
	cacheName = "kv"
)

// A request asks for a prompt's cache in the given pages of every layer. It is sent as JSON, and sent back when that is done.
type request struct {
	Prompt int   `json:"prompt"`
	Pages  []int `json:"pages"`
}

func page(cache []byte, layer, number int) []byte {
	return cache[layer*layerSize+number*pageSize:][:pageSize]
}

// compute stands in for the model. It fills the nth page of a prompt's layer.
func compute(page []byte, prompt, layer, n int) {
	random := rand.NewPCG(uint64(prompt), uint64(layer*poolPages+n))
	for ; len(page) > 0; page = page[8:] {
		binary.LittleEndian.PutUint64(page, random.Uint64())
	}
}

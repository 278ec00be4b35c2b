package efa

// Limits, as one real device reports them.
const (
	maxQPs       = 256
	maxCQs       = 512
	maxPDs       = 256
	maxAHs       = 1024
	maxRegions   = 1 << 18
	maxPages     = 96 << 30 / page
	maxSends     = 4096
	maxReceives  = 32768 // descriptors
	maxCQEs      = 32768
	maxSendSGEs  = 2
	maxRecvSGEs  = 3
	maxInline    = 32
	maxMessage   = 8928
	maxRDMA      = 1 << 30
	requestBytes = 64
)

// Limits that are guessed.
const (
	maxUARs      = 256
	maxEQs       = 8
	maxEQEs      = 1024
	minSends     = 32
	maxBatch     = 16 // requests between two doorbells
	maxRingBytes = maxSends * requestBytes
)

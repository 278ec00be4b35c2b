// Package mlx5 tests the mlx5 provider where the conformance suite cannot: against
// libmlx5, and with the ConnectX model steered into faults. Its tests are built only
// for a guest that has the model:
//
//	go run ./tests/guest test --device mlx5 ./tests/conformance/mlx5
//	go run ./tests/guest test --device mlx5 --dma-buf ./tests/conformance/mlx5 -- -run DMABuf -dma-buf
//
// # Differences from libmlx5
//
// Both libraries post the same seeded requests, across the end of the ring and the wrap of the 16-bit counters. The device must get
// the same doorbells and the same WQEs, and the kernel the same driver-private command data, apart from addresses, keys, numbers
// and these differences:
//
//   - Bytes that the device does not read, and in which libmlx5 leaves old data: padding after inline data, a fetch-add's second
//     operand, the unselected fields of a window's key, an unused immediate on DC, and what follows the end of a receive list.
//   - Our send rings are smaller, because libmlx5 reserves room in every WQE for a bind and for data together.
//   - Our SRQ rings are smaller, and have other links. libmlx5 doubles the ring so that a WQE is not reused right after a page
//     fault; we move such a WQE to the end of the list instead.
//   - Our SRQ leaves out empty SGEs, because the device reads a length of 0 as 2 GiB. This is not compared.
//   - We take no payloads in completions, which the test switches off in libmlx5. The poller would have to copy them, to addresses
//     that with RegisterAt or a dma-buf are not the process's.
package mlx5

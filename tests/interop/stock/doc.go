// Package stock keeps C programs on rdma-core's libraries passing on the ConnectX
// model, since they are what vouches for it. Its tests are built only for a guest
// that has the model:
//
//	go run ./tests/guest test --device mlx5 ./tests/interop/stock
package stock

// Package mlx5 tests the mlx5 provider where the conformance suite cannot: against
// libmlx5, and with the ConnectX model steered into faults. Its tests are built only
// for a guest that has the model:
//
//	go run ./tests/guest test --device mlx5 ./tests/conformance/mlx5
package mlx5

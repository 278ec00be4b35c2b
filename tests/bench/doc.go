// Package bench compares the library's speed with that of libibverbs, rsockets and UCX,
// on the same device in the same run. docs/performance.md has the method and the figures.
//
// rows.go and calls.go list what is compared, and testdata records each row's counts. To count
// the rows that match a pattern and judge them against the record:
//
//	go run ./tests/guest test --count-instructions --device mlx5 ./tests/bench -- -run Counts -rows 'UD|inline'
//
// The flag -record rewrites their record instead, and -profile 2000 divides their instructions among functions.
package bench

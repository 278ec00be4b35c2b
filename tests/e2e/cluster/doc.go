// Package cluster tests what connects hosts, between separate guests that know
// each other only through their networks:
//
//	go run ./tests/guest test --hosts 3 --rails 2 --kernel 6.12,6.1 ./tests/e2e/cluster
//
// Its files have the build tags "kernel && cluster". Every host runs every
// test, which begins with testbed.JoinCluster and leaves the host as it found it.
package cluster

// Package efa tests the efa provider against libefa. Its tests are built only for a guest that has the EFA model:
//
//	go run ./tests/guest test --device efa ./tests/conformance/efa
//
// A seeded series of requests goes from libefa to pureverbs, and then in the other direction, on SRD and UD. The test checks every
// byte of both regions after each batch. It also compares every request, receive descriptor and doorbell that the two libraries gave
// the device. Only IDs, keys, and the numbers of queue pairs and handles may differ.
//
// Debian 12's libefa cannot post writes, so in CI it is only the target of writes. To compare writes, give the test a later rdma-core:
//
//	micromamba create -y -p /tmp/rdma-core -c conda-forge rdma-core
//	go run ./tests/guest test --device efa ./tests/conformance/efa -- -libefa /tmp/rdma-core/lib
package efa

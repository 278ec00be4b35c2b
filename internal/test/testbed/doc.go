// Package testbed is how every test gets its devices, so that the same tests run
// on in-process devices, in a guest and on a user's hardware.
//
// The flag -device NAME[,NAME] names real devices. So do PUREVERBS_TEST_DEVICES
// and PUREVERBS_TEST_ADDRS, which a guest sets. With neither, each test has a
// fabric of in-process devices to itself. A package's TestMain must call [Main].
//
// # Where a test runs
//
// A test without a build tag runs on the host. It also runs in every guest, if its package has a test that uses
// this package or the tag "kernel". With a build constraint, a test runs:
//
//	kernel                        only in guests, as root
//	kernel && mlx5                only in guests with the ConnectX model
//	kernel && mlx5 && infiniband  only in guests whose model has InfiniBand ports
//	kernel && efa                 only in guests with the EFA model
//	kernel && cluster             on every host of a cluster at once
//	system                        on the host, with the C compilers, headers and QEMU that tests/run installs
//
// Some guests run every package that these rules select. The others run the packages that their rows in
// tests/guest/system/boots_test.go list. In a guest, [Configure] changes the network until the test ends.
//
// # Clusters
//
// A test of a cluster, and each of its subtests, begins with [JoinCluster], which gives it the hosts' ranks, names and
// addresses. [Cluster.Barrier] waits for the other hosts, [Swap] also exchanges a value with them, and [Cluster.CutPower]
// stops one host until the next test. All hosts must make those three calls in the same order.
// tests/e2e/cluster/bed_test.go shows them in use.
//
// Barriers go over a serial port, so they work whatever a test does to the network. Only one process of a host can use
// them at a time. When a test fails on one host, [Context] ends on the others, their barriers fail, and all go on with
// the next test. The names that cluster tests resolve are all in tests/e2e/cluster/hosts_test.go, because Go's
// resolver keeps /etc/hosts for five seconds.
package testbed

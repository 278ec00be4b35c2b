// Package compat proves that programs of the released commit still work. Its tests have the build tag "compat", and
// "tests/run compat" runs them. They take that commit from git's history, so a shallow clone needs `git fetch --unshallow` first.
//
// The released examples, their tests and the packages' Example functions are built against today's library, as a user's
// module would be, and the tests are run.
//
// The program in the directory peer, which must use only the released API, and the pureverbs command are built against both
// libraries. The two builds then talk between separate hosts, each in both roles, and check every byte:
//
//   - qp connects by Dial and by Handshake, each with default buffers, a window of one, a Domain, and DirectRecv on either side
//     and both; and by Prepare. It uses every operation, probes, rejects, shuts down and closes.
//   - socket runs streams over "rdma", "auto" and "tcp", and messages and replies over RDMA and TCP.
//   - group joins, adds, exchanges, links and leaves, with three members, and multicasts with each algorithm.
//   - shmem allocates, puts, gets, signals, adds, broadcasts, reduces, and refuses mismatched calls.
//   - pureverbs casts a file.
package compat

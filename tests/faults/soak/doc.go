// Package soak runs mixed traffic for a long time while everything around it goes wrong.
//
//	go run ./tests/guest --hosts 2 --timeout 170m test ./tests/faults/soak -- -v --duration 2h
//	go run ./tests/guest --timeout 35m test ./tests/faults/soak -- -v --duration 20m
//	go run ./tests/guest --device mlx5 --timeout 20m test ./tests/faults/soak -- -v --duration 10m
//
// Without --duration it is a smoke test of two seconds, on in-process devices. --seed varies the traffic.
//
// Ten workers open and close connections of qp, streams, message sockets, groups and engines of transfer, half of them to a
// process that is killed again and again, while the garbage collector runs. Each cycle takes a minute, and starts with a period
// without faults. On mlx5 the test then takes the link down. On rxe it drops, duplicates, reorders and corrupts packets with netem,
// and cuts the link by dropping them all, because a link that really goes down can leave the device unable to connect
// (docs/kernels.md#after-a-link-has-been-down).
//
// With --hosts, every guest runs the workers and the servers, and its workers use the servers of the next guest.
// The workers never pause between rounds. A run ends with a summary, and fails on:
//
//   - a wrong byte, checksum or atomic counter, or a protocol error;
//   - an impairment, kill or outage that met no traffic;
//   - an error in a session that nothing disturbed, or a worker that gets no data across in a period without faults;
//   - a worker that makes no progress for two minutes;
//   - growth beyond the first cycle's end by more than 8 descriptors, mappings, goroutines, kernel objects or connections in TotalStats, or 2 MiB of heap;
//   - anything that is left at the end, or in a guest a warning of the kernel's.
package soak

// Native measures what posting and polling cost on this CPU, beside libibverbs
// and a cgo binding of it. All run over plain memory, so it needs no device.
// Start it with the script "run"; docs/performance.md has the method.
package main

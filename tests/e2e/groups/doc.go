// Package groups tests package group and `pureverbs cast` with one process for each
// member. Its tests are built only for a guest. They take a selection of the
// cases, unless -full asks for every number of members, algorithm and size:
//
//	go run ./tests/guest test ./tests/e2e/groups -- -full -v
package groups

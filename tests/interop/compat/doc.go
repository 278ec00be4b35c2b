// Package compat proves that programs of the released commit still work. Its
// tests have the build tag "compat", and "tests/run compat" runs them.
//
// They take that commit from git's history. The program in the directory peer is
// built against it and against today's library, and the two builds talk to each
// other in guests. The released examples are built and run on today's library.
package compat

// Package install checks that the library and the command can be had from outside the
// checkout. It needs the build tag "release", and no network beyond the module cache.
package install

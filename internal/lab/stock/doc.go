// Package stock boots Debian from an SRP disk, with its own initramfs. It needs root and the build tag lab.
//
// Each test builds its files first, and then starts a lab of its own. To do the two apart, run the test once with
// -prepare DIR, and then with -prepared DIR.
package stock

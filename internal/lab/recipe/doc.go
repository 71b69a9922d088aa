// Package recipe runs the commands of docs/target.md. It has a lab of its own, as it replaces that lab's target.
package recipe

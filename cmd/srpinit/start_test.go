package main

import (
	"testing"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

func TestEveryRegularExpressionCompiles(*testing.T) { lazyregexp.CompileAll() }

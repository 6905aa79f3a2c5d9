// Indices in i32, and an unsigned test of both bounds at once.
func.func @counters(%n: i32, %A: memref<16xi32>, %B: memref<8xi32>) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %stop = arith.subi %n, %one : i32
  scf.for %i = %zero to %stop step %one : i32 {
    %twice = arith.addi %i, %i : i32
    %at = arith.index_cast %twice : i32 to index
    memref.store %i, %A[%at] : memref<16xi32>
  }
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  affine.for %i = 0 to 8 {
    %shifted = arith.subi %i, %c2 : index
    %inside = arith.cmpi ult, %shifted, %c4 : index
    %half = arith.divui %i, %c2 : index
    %a = memref.load %A[%half] : memref<16xi32>
    %b = arith.select %inside, %a, %n : i32
    affine.store %b, %B[%i] : memref<8xi32>
  }
  return
}

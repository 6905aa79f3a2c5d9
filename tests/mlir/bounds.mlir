#lower = affine_map<(d0) -> (0, d0 - 2)>
#upper = affine_map<(d0)[s0] -> (d0 + 3, s0)>
#even = affine_set<(d0, d1) : (d0 mod 2 == 0, d1 - d0 >= 0)>
!row = memref<12xf64>
func.func @bounds(%n: index, %X: memref<12x12xf64>, %Y: !row, %Z: memref<24xf64>) {
  affine.for %i = 1 to 12 step 2 {
    affine.for %j = max #lower(%i) to min #upper(%i)[%n] {
      %x = affine.load %X[%i, %j] : memref<12x12xf64>
      %y = affine.load %Y[%i] : !row
      affine.if #even(%j, %i) {
        %s = arith.subf %y, %x : f64
        affine.store %s, %Y[%i] : !row
      } else {
        %at = affine.apply affine_map<(d0, d1) -> (d0 ceildiv 3 + d1 floordiv 2)>(%i, %j)
        affine.store %x, %Z[%at + symbol(%n) - 1] : memref<24xf64>
      }
    }
  }
  affine.parallel (%i, %j) = (0, 0) to (12, 6) step (1, 2) {
    %x = affine.load %X[%i, %j] : memref<12x12xf64>
    %m = arith.negf %x : f64
    affine.store %m, %X[%i, %j + 1] : memref<12x12xf64>
  }
  return
}

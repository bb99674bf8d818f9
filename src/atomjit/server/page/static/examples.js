// Something to try, by the file name that tells its format.

export const EXAMPLES = {
  POSCAR: `SrTiO3, with Ti off its site
3.905
1 0 0
0 1 0
0 0 1
Sr Ti O
1 1 3
Direct
0.00 0.00 0.00
0.50 0.50 0.54
0.50 0.50 0.00
0.50 0.00 0.50
0.00 0.50 0.50
`,
  "water.xyz": `3
Water, with one bond stretched
O  0.000  0.000  0.119
H  0.000  0.763 -0.477
H  0.000 -0.850 -0.540
`,
};

# Switches on a product that the shipped limits leave off.
libraries: {hipblaslt: {targets: {gfx1250: {products: {mxfp8: {enabled: true}}}}}}

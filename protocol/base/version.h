#ifndef EMBC_VERSION_H
#define EMBC_VERSION_H

#define EMBC_RELEASE "0.1.0"

#endif

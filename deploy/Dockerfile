# deploy/release builds this, in a folder that holds the static binary and the licences.
FROM scratch
COPY bin/hangup /usr/local/bin/hangup
COPY share/doc/hangup/LICENSE share/doc/hangup/NOTICE.glibc /usr/share/doc/hangup/
ENV PATH=/usr/local/bin
LABEL org.opencontainers.image.title=hangup org.opencontainers.image.licenses="Apache-2.0 AND LGPL-2.1-or-later"
ENTRYPOINT ["hangup"]
CMD ["serve"]

-- A step's first delivery. `other` is the fence of its sender.

local nonce, lease, message = ARGV[7], ARGV[8], ARGV[9]
if other or (token and token ~= '0|queued|||') then return nil end

if type(try('ZADD', P .. 'leases', ('%d'):format(now + lease), boot)) ~= 'number'
  or type(try('SADD', HELD, id .. '\31' .. name)) ~= 'number'
  or try('HSETNX', SAVED, 'm:' .. name, message) ~= 1
then return nil end

local held = '0|held|' .. holder .. '|' .. nonce .. '|'
book = BOOK:format(
  token and open or open + 1, version + 1, care, grown + cost(#held), saved_grown + cost(#message))
redis.call('HSET', KEY, 'book', book, 'updated', ('%d'):format(now), TOKEN, held, ROW, row)
return 1
